"""reshard eval"""

from typing import Any

import reshard
from reshard.cli import options as flags
from reshard.cli.output import show

DATA = (
    flags.flag("data", "Text, or JSON Lines with text, or with input_ids and labels.", required=True, metavar="FILE"),
    flags.store_options("data_options", "the data file"),
    flags.count("dp", "The least data parallel size.", default=1),
    flags.text("dtype", "fp32", "fp32|bf16", "The type to compute in."),
    flags.count("sequence_length", "Tokens in a window: 2048, or the model's limit."),
    flags.count("batch_size", "Windows in a microbatch: up to 8, or 2048 tokens."),
)


@flags.command("eval CKPT", DATA, flags.LAYOUT, flags.SOURCE, flags.EXECUTOR, flags.DEVICE)
def command(ckpt: str, json: bool, **options: Any) -> None:
    """Measure a checkpoint's loss and perplexity on a data file.

    \b
    Example:
      reshard eval mixtral-megatron --data held-out.jsonl --tp 2 --pp 2 --ep 2
    """
    result = reshard.eval(ckpt, progress=True, **options)
    show(result.to_dict(), result.summary, json)
