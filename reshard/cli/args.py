"""reshard args"""

from typing import Any

import reshard
from reshard.cli import options as flags
from reshard.cli.output import show


@flags.command("args CKPT", flags.LAYOUT, flags.SOURCE)
def command(ckpt: str, json: bool, **options: Any) -> None:
    """Print the Megatron-LM flags that load a checkpoint.

    \b
    Example:
      reshard args qwen3-megatron --tp 4 --ep 8
    """
    result = reshard.args(ckpt, **options)
    show(result.to_dict(), [result.command], json)
