"""reshard inspect"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import reshard
from reshard.cli import options as flags
from reshard.cli.output import row, show
from reshard.cli.summaries import target_text
from reshard.text import count_text, size_text

if TYPE_CHECKING:
    from reshard.api.results import Inspection


@flags.command("inspect CKPT", flags.SOURCE)
def command(ckpt: str, json: bool, **options: Any) -> None:
    """Show a checkpoint's format, family, layout and types. Checks from the headers alone that it is whole.

    \b
    Example:
      reshard inspect s3://ckpt/qwen3
    """
    result = reshard.inspect(ckpt, **options)
    show(result.to_dict(), _summary(result), json)


def _summary(result: "Inspection") -> Iterator[str]:
    yield result.path
    details = "".join(f", {name.replace('_', ' ')} {value}" for name, value in result.details.items())
    yield row("format", target_text(result.format, result.layout) + details)
    counts = {"layers": result.layers, "MTP": result.mtp_layers, "experts": result.experts, "tokens": result.vocab_size}
    sizes = (f"{count} {name}" for name, count in counts.items() if count)
    yield row("family", ", ".join([result.family or "not recorded", *sizes]))
    parameters = f"{count_text(result.parameters)} parameters, " if result.parameters else ""
    yield row("size", parameters + size_text(result.bytes))
    yield row("dtypes", ", ".join(f"{dtype} ({count} tensors)" for dtype, count in result.dtypes.items()))
    if result.iteration:
        yield row("iteration", result.iteration)
    if result.optimizer:
        yield row("optimizer", f"{result.optimizer['kind']}, {size_text(result.optimizer['bytes'])}")
    yield from (row("also", f"{rule} ({count})") for rule, count in result.dropped.items())
    yield row("complete", "yes: the headers cover every tensor once" if result.complete else "unknown without --like")
