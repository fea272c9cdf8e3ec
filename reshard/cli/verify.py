"""reshard verify"""

from typing import Any

import reshard
from reshard.cli import options as flags
from reshard.cli.output import show
from reshard.cli.summaries import proof_rows

LEVEL = flags.text("level", "bytes", "bytes|forward", "forward also runs both models.")


@flags.command(
    "verify A B",
    [LEVEL],
    flags.LAYOUT,
    flags.SOURCE,
    flags.OPTIMIZER,
    flags.DESTINATION,
    flags.WORKERS,
    flags.FORWARD,
    flags.REPORT,
)
def command(a: str, b: str, json: bool, **options: Any) -> None:
    """Check that A and B hold the same model, whoever wrote them.

    A is the reference, and B may be in any format.

    \b
    Example:
      reshard verify qwen3-hf qwen3-megatron --level forward
    """
    result = reshard.verify(a, b, progress=True, **options)
    verdict = "The checkpoints match" if result.ok else "The checkpoints DIFFER"
    show(result.to_dict(), [verdict, *proof_rows(result.bytes, result.forward)], json)
