"""From an index of numpy's or torch's to the window that it selects from."""

import operator
from typing import Any

import numpy as np

from reshard.pieces import Shape
from reshard.planner.windows import Window


def narrowed(index: Any, shape: Shape) -> tuple[Window, tuple[Any, ...]]:
    """The smallest window that holds what an index selects, and the index that selects the same from that window."""
    if not isinstance(index, tuple):
        index = (index,)
    items = [_plain(item) for item in index]
    if sum(item is Ellipsis for item in items) > 1:
        raise IndexError("an index can have only one ellipsis")
    unnamed = len(shape) - sum(map(_axes_taken, items))
    if unnamed < 0:
        raise IndexError(f"too many indices for a tensor of the shape {list(shape)}")
    if not any(item is Ellipsis for item in items):
        items.append(Ellipsis)  # which also keeps numpy from giving a scalar
    window: list[range] = []
    relative = []
    for item in items:
        axes = unnamed if item is Ellipsis else _axes_taken(item)
        sizes = shape[len(window) : len(window) + axes]
        if item is None or item is Ellipsis or _is_mask(item):
            window += map(range, sizes)
            relative.append(item)
            continue
        span, shifted = _sliced(item, sizes[0]) if isinstance(item, slice) else _picked(item, sizes[0])
        window.append(span)
        relative.append(shifted)
    return tuple(window), tuple(relative)


def _plain(item: Any) -> Any:
    """An item of an index as None, an ellipsis, a slice, an int, a bool, or an array of ints or bools."""
    if item is None or item is Ellipsis or isinstance(item, slice | int):
        return item
    array = np.array(item.tolist() if hasattr(item, "tolist") else item)  # a tensor may be on any device
    if not array.size and array.dtype.kind == "f":
        return array.astype(np.int64)
    if array.dtype.kind not in "ib":
        raise IndexError(f"{item!r:.80} is no index: give whole numbers, slices, an ellipsis, None or a mask")
    return array if array.ndim else array.item()


def _is_mask(item: Any) -> bool:
    return isinstance(item, bool) or (isinstance(item, np.ndarray) and item.dtype == bool)


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return int(np.ndim(item)) if _is_mask(item) else 1


def _sliced(item: slice, size: int) -> tuple[range, slice]:
    if item.step is not None and operator.index(item.step) < 1:
        raise ValueError("a slice's step must be greater than zero")
    chosen = range(size)[item]
    if not chosen:
        return range(0), slice(None)
    return range(chosen[0], chosen[-1] + 1), slice(None, None, chosen.step)


def _picked(item: Any, size: int) -> tuple[range, Any]:
    """For a number or an array of them."""
    numbers = np.asarray(item)
    if not numbers.size:
        return range(0), item
    outside = numbers[(numbers < -size) | (numbers >= size)]
    if outside.size:
        raise IndexError(f"index {outside[0]} is out of bounds for an axis of size {size}")
    numbers = numbers % size
    first = int(numbers.min())
    return range(first, int(numbers.max()) + 1), 0 if isinstance(item, int) else numbers - first
