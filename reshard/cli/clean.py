"""reshard clean"""

from typing import Any

import reshard
from reshard.cli import options as flags
from reshard.cli.output import show


@flags.command("clean DST", flags.DESTINATION)
def command(dst: str, json: bool, **options: Any) -> None:
    """Remove an unfinished conversion at DST, and its open uploads.

    \b
    Example:
      reshard clean s3://ckpt/qwen3
    """
    result = reshard.clean(dst, **options)
    show(result.to_dict(), [f"Removed {result.removed_files} files and {result.aborted_uploads} open uploads"], json)
