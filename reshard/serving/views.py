"""Which window of a tensor a strided view of it lies in."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from reshard.pieces import Shape
from reshard.planner.windows import Window, shape_of, whole_window


class StridedView(NamedTuple):
    """Of a tensor that has no gaps. Strides and the offset count elements."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int


def enclosed(view: StridedView, shape: Shape) -> tuple[Window, StridedView]:
    """A small window that holds a view with elements, and the same view of a tensor that is only that window."""
    # A view that runs on from one line into the next is located with the last axes taken as one. One axis always does.
    for depth in range(len(shape), 0, -1):
        if found := _enclosed_by_axes(view, shape, depth):
            return found
    return (), view


def _enclosed_by_axes(view: StridedView, shape: Shape, depth: int) -> tuple[Window, StridedView] | None:
    """For a window that is whole in all but the first `depth` axes."""
    inner = math.prod(shape[depth:])
    merged = _merged(shape, depth)
    first = _position(view.offset, merged)
    steps = [_position(stride, merged) for stride in view.strides]
    last = list(first)
    for size, step in zip(view.shape, steps, strict=True):
        last = [at + (size - 1) * along for at, along in zip(last, step, strict=True)]
    if any(at >= size for at, size in zip(last, merged, strict=True)):
        return None
    outer = [range(start, end + 1) for start, end in zip(first[:-1], last[:-1], strict=True)]
    window = (*outer, range(first[-1] // inner, last[-1] // inner + 1), *whole_window(shape[depth:]))
    narrow = _merged(shape_of(window), depth)
    strides = tuple(_offset(step, narrow) for step in steps)
    return window, StridedView(view.shape, strides, first[-1] % inner)


def _merged(shape: Shape, depth: int) -> Shape:
    return (*shape[: depth - 1], math.prod(shape[depth - 1 :]))


def _position(offset: int, shape: Shape) -> list[int]:
    """The index along each axis. That of the first may be past its end."""
    indices = []
    for size in reversed(shape[1:]):
        offset, index = divmod(offset, size)
        indices.append(index)
    return [offset, *reversed(indices)]


def _offset(position: Sequence[int], shape: Shape) -> int:
    offset = 0
    for index, size in zip(position, shape, strict=True):
        offset = offset * size + index
    return offset
