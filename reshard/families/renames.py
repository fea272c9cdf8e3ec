"""How transformers' names for a family's tensors differ from those in the release's files."""

import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

Renames = Mapping[str, str]  # from a pattern to its replacement. They are applied to a key in turn
NO_RENAMES: Renames = MappingProxyType({})


class Split(NamedTuple):
    """A module whose rows transformers deals out to several modules, in equal runs."""

    module: str  # its own name, without what comes before it
    parts: tuple[str, ...]
    rotated: tuple[str, ...]  # the parts in which a head's even rows then come before its odd ones, for RoPE
    heads: Callable[[Mapping[str, Any]], int]  # from the whole config


def renamed(key: str, renames: Renames) -> str:
    for pattern, replacement in renames.items():
        key = re.sub(pattern, replacement, key)
    return key
