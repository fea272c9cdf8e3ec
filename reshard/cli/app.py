"""The commands, gathered."""

import os

import click

from reshard.cli import commands
from reshard.version import __version__

SHELLS = ("bash", "zsh", "fish")


def _show_completion(context: click.Context, option: click.Parameter, shell: str | None) -> None:
    if shell is None:
        return
    from click.shell_completion import get_completion_class

    kind = get_completion_class(shell or os.path.basename(os.environ.get("SHELL", "")))
    if kind is None:
        raise click.BadParameter(f"Name the shell: {', '.join(SHELLS)}.")
    print(kind(context.command, {}, "reshard", "_RESHARD_COMPLETE").source())
    context.exit()


@click.group(
    commands=[value for value in vars(commands).values() if isinstance(value, click.Command)],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(__version__, message="reshard %(version)s", help="Print the version.")
@click.option(
    "--show-completion",
    is_flag=False,
    flag_value="",
    metavar=f"[{'|'.join(SHELLS)}]",
    callback=_show_completion,
    expose_value=False,
    help="Print the completion script for this shell, or for yours.",
)
def app() -> None:
    """Convert and reshard model checkpoints, and prove the result.

    Exit status: 0 done; 1 a check found a difference; 2 bad input or a refusal; 3 storage or cluster failure.
    """
