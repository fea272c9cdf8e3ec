"""reshard clean"""

from typing import Annotated, Any

import typer

import reshard
from reshard.cli import options as flags
from reshard.cli.output import show


@flags.with_flags(flags.DESTINATION)
def command(
    dst: Annotated[str, typer.Argument(help="The target of a conversion that did not finish.")],
    json: flags.Json = False,
    **options: Any,
) -> None:
    """Remove an unfinished conversion and its open uploads.

    \b
    Example:
      reshard clean s3://ckpt/qwen3
    """
    result = reshard.clean(dst, **options)
    show(result.to_dict(), [f"Removed {result.removed_files} files and {result.aborted_uploads} open uploads"], json)
