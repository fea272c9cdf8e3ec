"""The settings that PEFT lets differ between modules: `rank_pattern` and `alpha_pattern`."""

import re
from collections.abc import Mapping
from typing import Any

from reshard.errors import InputError
from reshard.expressions import Expressions

_NAME = re.compile(r"[\w.]+")
_ESCAPED_NAME = re.compile(r"\w*+(?:\\\.\w*+)++")
Lengths = tuple[int, ...]  # of the parts of a dotted name


class ByModule:
    """PEFT takes the first pattern that matches the end of a module's name, from a dot.

    EVA saves a pattern for each module, so those that are names, escaped or not, are looked up and not tried in turn.
    """

    def __init__(self, patterns: object, default: object, origin: str) -> None:
        if not isinstance(patterns, Mapping):
            raise InputError(f"{origin} is {patterns!r:.80}, and no object of patterns. Correct it.")
        self._values = patterns
        self._default = default
        self._places = {pattern: place for place, pattern in enumerate(patterns)}
        self._names = set(filter(_NAME.fullmatch, patterns))
        self._escaped = set(filter(_ESCAPED_NAME.fullmatch, patterns))
        self._lengths = {tuple(map(len, name.split("."))) for name in self._names}
        others = [pattern for pattern in patterns if pattern not in self._names and pattern not in self._escaped]
        self._expressions = Expressions(others, origin, r"(.*\.)?({})$")

    def of(self, module: str) -> Any:
        endings = (_ending(module, lengths) for lengths in self._lengths)
        matching = [ending for ending in endings if ending in self._names]
        if self._escaped:
            parts = module.split(".")
            matching += self._escaped.intersection(r"\.".join(parts[first:]) for first in range(len(parts)))
        expression = self._expressions.first(module)
        if expression is not None:
            matching.append(expression)
        if not matching:
            return self._default
        return self._values[min(matching, key=self._places.__getitem__)]


def _ending(module: str, lengths: Lengths) -> str:
    """The one name with parts of these lengths that would match the module. Its dots stand for any character."""
    start = len(module) - sum(lengths) - (len(lengths) - 1)
    if start < 0 or (start > 0 and module[start - 1] != "."):
        return ""
    parts = []
    for length in lengths:
        parts.append(module[start : start + length])
        start += length + 1
    return ".".join(parts)
