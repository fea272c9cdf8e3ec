"""reshard diff"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import reshard
from reshard.cli import options as flags
from reshard.cli.output import show

if TYPE_CHECKING:
    from reshard.api.results import Difference

MAX_LINES = 200


@flags.command("diff A B", flags.SOURCE, flags.DESTINATION, flags.WORKERS)
def command(a: str, b: str, json: bool, **options: Any) -> None:
    """List the tensors that differ between A and B, and by how much.

    \b
    Example:
      reshard diff qwen3-hf qwen3-megatron
    """
    result = reshard.diff(a, b, progress=True, **options)
    lines = list(_lines(result))
    more = [f"... and {len(lines) - MAX_LINES} more; --json lists them all"] * (len(lines) > MAX_LINES)
    missing = len(result.only_in_a) + len(result.only_in_b)
    total = f"{len(result.different)} of {result.tensors} tensors differ, and {missing} are in only one checkpoint"
    show(result.to_dict(), [*lines[:MAX_LINES], *more, total], json)


def _lines(result: "Difference") -> Iterator[str]:
    yield from (f"{name} is missing from B" for name in result.only_in_a)
    yield from (f"{name} is missing from A" for name in result.only_in_b)
    for found in result.different:
        errors = (
            f"{label} {'not finite' if found[key] is None else format(found[key], '.3g')}"
            for key, label in _ERRORS
            if key in found
        )
        yield ", ".join([found["message"], *errors])


_ERRORS = (("max_error", "maximum error"), ("relative_error", "relative error"))
