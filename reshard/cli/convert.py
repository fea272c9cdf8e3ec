"""reshard convert"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import reshard
from reshard.cli import options as flags
from reshard.cli.output import row, show
from reshard.cli.summaries import dropped_rows, proof_rows, target_text
from reshard.text import duration_text, size_text

if TYPE_CHECKING:
    from reshard.api.results import Conversion


OVERWRITE = flags.switch("overwrite", "Replace what reshard wrote there before.")


@flags.command(
    "convert SRC DST",
    flags.TO,
    [OVERWRITE],
    flags.LAYOUT,
    flags.TARGET,
    flags.SOURCE,
    flags.DESTINATION,
    flags.WORKERS,
    flags.FORWARD,
    flags.REPORT,
)
def command(src: str, dst: str, json: bool, **options: Any) -> None:
    """Convert a checkpoint to another format or layout.

    SRC and DST are paths or URLs, and DST is an empty or new folder.

    \b
    Example:
      reshard convert s3://models/qwen3 s3://ckpt/qwen3 --to megatron --tp 2 --pp 2 --ep 8 --verify forward
    """
    try:
        result = reshard.convert(src, dst, progress=True, **options)
    except reshard.MismatchError as error:
        if error.result and not json:
            show(error.result.to_dict(), _summary(error.result), False)
        raise
    show(result.to_dict(), _summary(result), json)


def _summary(result: "Conversion") -> Iterator[str]:
    yield f"Converted {result.family} to {target_text(result.format, result.layout)}"
    yield row("target", result.target)
    kept = f", {size_text(result.resumed_bytes)} kept from an earlier run" if result.resumed_bytes else ""
    yield row("moved", f"{size_text(result.read_bytes)} read, {size_text(result.write_bytes)} written{kept}")
    yield row("took", f"{duration_text(result.seconds)}, {result.executor} executor, {result.workers} workers")
    yield from dropped_rows(result.dropped)
    yield from proof_rows(result.verify.get("bytes"), result.verify.get("forward"))
