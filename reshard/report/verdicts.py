"""The parts of a verdict that the page and the command line both give."""

from collections.abc import Mapping
from typing import Any


def left_out_text(forward: Mapping[str, Any]) -> str:
    """What qualifies a forward check that has passed. Empty if nothing does."""
    names = forward.get("left_out")
    if not names:
        return ""
    return f", but only with these accepted differences left out: {', '.join(names)}"


def record_text(record: Mapping[str, Any] | None) -> str:
    """What a checkpoint that was verified alone was held against."""
    if record is None:
        return "nothing, since no reshard.json describes it"
    digests = "and the weights' digests" if record["digests"] else "but no digests"
    return f"{record['path']}: {record['files']:,} files, {digests}"
