"""Read the optimizer's small values, which are pickled, as plain data."""

import math
from typing import Any

from reshard.containers import unpickle
from reshard.containers.elements import read_elements
from reshard.containers.torchzip import Archive
from reshard.dtypes import numeric
from reshard.errors import InputError
from reshard.storage import Reader

_MAX_DEPTH = 4


def plain(store: Reader, archive: Archive, value: Any, depth: int = 0) -> Any:
    """The value in builtin types, which any torch.load accepts. A tensor of one element becomes a number."""
    if value is None or type(value) in (bool, float, str) or (type(value) is int and abs(value) < 2**128):
        return value
    if isinstance(value, unpickle.Tensor):
        if math.prod(value.shape) == 1:
            return read_elements(store, archive.blob(value)).view(numeric(value.dtype)).item()
    elif depth < _MAX_DEPTH and type(value) in (list, tuple):
        return type(value)(plain(store, archive, item, depth + 1) for item in value)
    elif depth < _MAX_DEPTH and isinstance(value, dict) and all(type(key) is str for key in value):
        return {key: plain(store, archive, item, depth + 1) for key, item in value.items()}
    what = unpickle.qualname(value) or type(value).__name__
    raise InputError(f"{archive.name} holds a {what} among the optimizer's settings, where plain values belong.")


def chain(optimizer: Any) -> list[Any]:
    """The entry of each chained optimizer. One alone is saved bare."""
    if isinstance(optimizer, dict) and optimizer and all(type(key) is int for key in optimizer):
        return [optimizer[key] for key in sorted(optimizer)]
    return optimizer if isinstance(optimizer, list) else [optimizer]


def inner(entry: Any) -> dict[str, Any]:
    """torch's own state dict. Megatron wraps it, except for a model in fp32 without the distributed optimizer."""
    return unpickle.fields(unpickle.fields(entry).get("optimizer", entry))


def groups_of(entry: Any) -> list[dict[str, Any]]:
    groups = inner(entry).get("param_groups")
    if not isinstance(groups, list) or not all(isinstance(group, dict) for group in groups):
        raise InputError("Its parameter groups are missing or damaged.")
    return groups


def for_experts(entry: Any) -> bool:
    return any(group.get("is_expert_parallel") is True for group in groups_of(entry))
