"""Sizes as people type and read them, and text that is safe to print."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from reshard.errors import InputError

_UNITS = "kmgt"

NAMELESS = "a model with no family"


def parse_size(value: int | str, option: str) -> int:
    """5GB is 5 * 10**9 bytes, and 5GiB is 5 * 2**30, in any case."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    size = found and int(float(found[1]) * (1024 if found[3] else 1000) ** (_UNITS.find(found[2] or "-") + 1))
    if not size:
        raise InputError(f"{option} is {value!r}. Give a size above zero, such as 512MiB or 5GB.")
    return size


def size_text(size: float) -> str:
    return _scaled(size, ("B", "kB", "MB", "GB", "TB"), " ")


def count_text(count: float) -> str:
    return _scaled(count, ("", "K", "M", "B", "T"), "")


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"


def printable(text: str) -> str:
    """Control characters from a checkpoint become escapes, so that they cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def decoded(data: bytes) -> str:
    """A small text file, as any editor or shell may have saved it."""
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")


def _scaled(value: float, units: tuple[str, ...], gap: str) -> str:
    for unit in units[:-1]:
        if value < 999.5:
            return f"{value:.3g}{gap}{unit}"
        value /= 1000
    return f"{value:.2f}{gap}{units[-1]}"


def ranges_text(numbers: Sequence[int]) -> str:
    """0-3, 8-11"""
    runs = [[number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def holdings_text(rank: Mapping[str, Any]) -> str:
    """A row of the rank table, in words."""
    layers = [f"layer{'s' * (len(rank['layers']) > 1)} {ranges_text(rank['layers'])}"] * bool(rank["layers"])
    mtp = [f"{rank['mtp_layers']} MTP"] * bool(rank["mtp_layers"])
    first = ["vision tower"] * rank.get("tower", 0) + ["embedding"] * rank["embedding"]
    return "; ".join(first + layers + mtp + ["output"] * rank["output"]) or "nothing"
