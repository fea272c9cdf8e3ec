"""reshard eval"""

from typing import Annotated, Any

import typer

import reshard
from reshard.cli import options as flags
from reshard.cli.output import show

Checkpoint = Annotated[str, typer.Argument(help="The checkpoint, in any format.")]
Data = Annotated[str, typer.Option(metavar="FILE", help="Text, or JSON Lines with text, or with input_ids and labels.")]
DataOptions = Annotated[
    list[str] | None, typer.Option("--data-option", metavar="K=V", help="An fsspec option for the data file.")
]
Replicas = Annotated[int, typer.Option(metavar="N", help="The least data parallel size.")]
Length = Annotated[int | None, typer.Option(metavar="N", help="Tokens in a window: 2048, or the model's limit.")]
Rows = Annotated[int | None, typer.Option(metavar="N", help="Windows in a microbatch: up to 8, or 2048 tokens.")]


@flags.with_flags(flags.LAYOUT, flags.SOURCE, flags.EXECUTOR)
def command(
    ckpt: Checkpoint,
    data: Data,
    dp: Replicas = 1,
    dtype: Annotated[str, typer.Option(metavar="fp32|bf16", help="The type to compute in.")] = "fp32",
    sequence_length: Length = None,
    batch_size: Rows = None,
    data_options: DataOptions = None,
    json: flags.Json = False,
    **options: Any,
) -> None:
    """Measure a checkpoint's loss and perplexity on a data file.

    \b
    Example:
      reshard eval mixtral-megatron --data held-out.jsonl --tp 2 --pp 2 --ep 2
    """
    options |= {"sequence_length": sequence_length, "batch_size": batch_size, "data_options": data_options}
    result = reshard.eval(ckpt, data, dp=dp, dtype=dtype, progress=True, **options)
    show(result.to_dict(), result.summary, json)
