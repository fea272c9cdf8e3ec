"""reshard convert"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import reshard
from reshard.cli import options as flags
from reshard.cli.output import row, show
from reshard.cli.summaries import dropped_rows, proof_rows, target_text
from reshard.text import duration_text, size_text

if TYPE_CHECKING:
    from reshard.api.results import Conversion

To = Annotated[str, typer.Option("--to", metavar="hf|megatron|megatron-legacy|nanotron", help="The target's format.")]


@flags.with_flags(
    flags.LAYOUT, flags.TARGET, flags.SOURCE, flags.DESTINATION, flags.WORKERS, flags.FORWARD, flags.REPORT
)
def command(
    src: Annotated[str, typer.Argument(help="A checkpoint: a path or a URL.")],
    dst: Annotated[str, typer.Argument(help="An empty or new folder: a path or a URL.")],
    to: To,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what reshard wrote there before.")] = False,
    json: flags.Json = False,
    **options: Any,
) -> None:
    """Convert a checkpoint to another format or layout.

    \b
    Example:
      reshard convert s3://models/qwen3 s3://ckpt/qwen3 --to megatron --tp 2 --pp 2 --ep 8 --verify forward
    """
    try:
        result = reshard.convert(src, dst, to, overwrite=overwrite, progress=True, **options)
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
