"""Copy an unpickled value into builtin types, which name no class when they are pickled again."""

import math
from collections.abc import Callable
from typing import Any

from reshard.containers import unpickle
from reshard.containers.elements import read_elements
from reshard.containers.torchzip import Archive
from reshard.dtypes import numeric
from reshard.errors import InputError
from reshard.storage import Reader

_MAX_DEPTH = 16
_MAX_INTEGER = 2**128


def as_builtins(value: Any, other: Callable[[Any], Any], depth: int = _MAX_DEPTH) -> Any:
    """The value as numbers, text and containers of those.

    `other` gives what stands for anything else, or raises. It is also given a container that is nested too deeply.
    """
    if _is_scalar(value):
        return value
    if depth and type(value) in (list, tuple):
        return type(value)(as_builtins(item, other, depth - 1) for item in value)
    if depth and isinstance(value, dict) and all(map(_is_scalar, value)):
        return {key: as_builtins(item, other, depth - 1) for key, item in value.items()}
    return other(value)


def read_plain(store: Reader, archive: Archive, value: Any) -> Any:
    """An optimizer's setting in builtin types. A tensor of one element is read from the archive, as a number."""

    def number(item: Any) -> Any:
        if isinstance(item, unpickle.Tensor) and math.prod(item.shape) == 1:
            return read_elements(store, archive.blob(item)).view(numeric(item.dtype)).item()
        what = unpickle.qualname(item) or type(item).__name__
        raise InputError(f"{archive.name} holds a {what} among the optimizer's settings, where plain values belong.")

    return as_builtins(value, number)


def _is_scalar(value: Any) -> bool:
    if type(value) is int:
        return abs(value) < _MAX_INTEGER
    return value is None or type(value) in (bool, float, str)
