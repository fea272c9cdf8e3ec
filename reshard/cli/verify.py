"""reshard verify"""

from typing import Annotated, Any

import typer

import reshard
from reshard.cli import options as flags
from reshard.cli.output import show
from reshard.cli.summaries import proof_rows

First = Annotated[str, typer.Argument(help="The reference checkpoint.")]
Second = Annotated[str, typer.Argument(help="The checkpoint to compare with it, in any format.")]


@flags.with_flags(
    flags.LAYOUT, flags.SOURCE, flags.OPTIMIZER, flags.DESTINATION, flags.WORKERS, flags.FORWARD, flags.REPORT
)
def command(
    a: First,
    b: Second,
    level: Annotated[str, typer.Option(metavar="bytes|forward", help="forward also runs both models.")] = "bytes",
    json: flags.Json = False,
    **options: Any,
) -> None:
    """Check that two checkpoints hold the same model, whoever wrote them.

    \b
    Example:
      reshard verify qwen3-hf qwen3-megatron --level forward
    """
    result = reshard.verify(a, b, level=level, progress=True, **options)
    verdict = "The checkpoints match" if result.ok else "The checkpoints DIFFER"
    show(result.to_dict(), [verdict, *proof_rows(result.bytes, result.forward)], json)
