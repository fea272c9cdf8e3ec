"""Lines that more than one command prints."""

from collections.abc import Iterator, Mapping
from typing import Any

from reshard.cli.output import row
from reshard.layout import Layout


def target_text(format: str, layout: Mapping[str, Any] | None) -> str:
    return format if format == "hf" or layout is None else f"{format}, {Layout(**layout)}"


def dropped_rows(dropped: Mapping[str, int]) -> Iterator[str]:
    return (row("dropped", f"{rule} ({count})") for rule, count in dropped.items())


def proof_rows(bytes: Mapping[str, Any] | None, forward: Mapping[str, Any] | None) -> Iterator[str]:
    """Each level by itself, since each proves something else."""
    if bytes is None:
        yield row("bytes", "not checked")
    elif bytes["ok"]:
        cast = f", {bytes['converted']} after a change of type" if bytes.get("converted") else ""
        yield row("bytes", f"passed: the digests of {bytes['tensors']} tensors match{cast}")
    else:
        yield row("bytes", f"FAILED: {bytes['first_mismatch']['message']} ({bytes['mismatches']} in all)")
    if forward is None:
        yield row("forward", "not run")
        return
    yield row("forward", "passed" if forward["ok"] else f"FAILED: {forward['first_mismatch']['message']}")
    yield from (row("", line) for line in forward["summary"])
