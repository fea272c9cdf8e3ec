"""The command line: a thin skin over the functions in reshard.api."""


def main() -> None:
    from reshard.cli.app import app

    app(prog_name="reshard")
