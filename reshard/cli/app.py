"""The commands, gathered."""

from typing import Annotated

import typer

from reshard.cli import args, clean, convert, diff, evaluate, inspect, plan, verify
from reshard.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,  # rich would double the time that --help takes
    pretty_exceptions_enable=False,  # those print local variables, which may hold keys
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _version(asked: bool) -> None:
    if asked:
        print(f"reshard {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Convert and reshard model checkpoints between Hugging Face and Megatron, and prove the result.

    Exit status: 0 done; 1 a check found a difference; 2 bad input or a refusal; 3 storage or cluster failure.
    """


for _name, _module in {
    "convert": convert,
    "plan": plan,
    "inspect": inspect,
    "verify": verify,
    "diff": diff,
    "eval": evaluate,
    "args": args,
    "clean": clean,
}.items():
    app.command(_name)(_module.command)
