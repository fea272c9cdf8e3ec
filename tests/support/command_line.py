"""Run the command line in this process."""

from click.testing import CliRunner

from reshard.cli.app import app


def run(*words):
    result = CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr
