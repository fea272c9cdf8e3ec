"""Sizes as people type and read them, and text that is safe to print."""

import codecs
import re
from collections.abc import Mapping, Sequence
from typing import Any

from reshard.errors import InputError

_POWERS = {None: 0, "k": 1, "m": 2, "g": 3, "t": 4}

NAMELESS = "a model with no family"


def parse_size(value: int | str, option: str) -> int:
    """The bytes that an option means. 5GB is 5 * 10**9, and 5GiB is 5 * 2**30, in any case."""
    size = 0
    if match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(value).strip().lower()):
        number, prefix, binary = match.groups()
        base = 1024 if binary else 1000
        size = int(float(number) * base ** _POWERS[prefix])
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
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", "replace")


def _scaled(value: float, units: tuple[str, ...], gap: str) -> str:
    for unit in units[:-1]:
        if value < 999.5:
            return f"{value:.3g}{gap}{unit}"
        value /= 1000
    return f"{value:.2f}{gap}{units[-1]}"


def ranges_text(numbers: Sequence[int]) -> str:
    """Ascending numbers in short, as in `0-3, 8-11`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def holdings_text(rank: Mapping[str, Any]) -> str:
    """A row of the rank table, in words."""
    parts = []
    if rank.get("tower"):
        parts.append("vision tower")
    if rank["embedding"]:
        parts.append("embedding")
    if layers := rank["layers"]:
        noun = "layers" if len(layers) > 1 else "layer"
        parts.append(f"{noun} {ranges_text(layers)}")
    if rank["mtp_layers"]:
        parts.append(f"{rank['mtp_layers']} MTP")
    if rank["output"]:
        parts.append("output")
    return "; ".join(parts) or "nothing"
