"""Pieces: where a box of a logical tensor lies in a stored array.

Fusing, splitting, interleaving and transposing are all strides, so one description serves reading and writing.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from reshard.dtypes import BITS, SIZE, Values

Shape = tuple[int, ...]
PADDING = ""  # in place of a tensor's name: zeros on writing, dropped on reading
new = tuple.__new__  # makes a NamedTuple in half the time, where a model has a hundred thousand
_PRIME = 2**127 - 1
_BASE = 0x2545F4914F6CDD1D9E3779B97F4A7C15


def matrix(shape: Shape) -> tuple[int, int]:
    """The rows and columns of a logical tensor."""
    return shape[0] if shape else 1, math.prod(shape[1:])


class Box(NamedTuple):
    """Rows top to bottom and columns left to right, the ends left out."""

    top: int
    bottom: int
    left: int
    right: int

    @classmethod
    def whole(cls, rows: int, columns: int) -> "Box":
        return cls(0, rows, 0, columns)

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def size(self) -> int:
        return (self.bottom - self.top) * (self.right - self.left)

    def overlap(self, other: "Box") -> "Box | None":
        if self == other:
            return self
        top, bottom, left, right = other
        # Comparisons take a quarter of the time of `max` and `min`, and this runs for every piece.
        top = self.top if self.top > top else top
        bottom = self.bottom if self.bottom < bottom else bottom
        left = self.left if self.left > left else left
        right = self.right if self.right < right else right
        return new(Box, (top, bottom, left, right)) if top < bottom and left < right else None

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """The index of this box in an array that holds `outer`."""
        rows = slice(self.top - outer.top, self.bottom - outer.top)
        return rows, slice(self.left - outer.left, self.right - outer.left)

    def __str__(self) -> str:
        return f"rows {self.top}:{self.bottom}, columns {self.left}:{self.right}"


class Piece(NamedTuple):
    """A box of a tensor, and its place in a flat array. Offsets and steps count elements."""

    tensor: str
    box: Box
    offset: int
    row_step: int
    column_step: int

    @property
    def end(self) -> int:
        top, bottom, left, right = self.box
        return self.offset + (bottom - top - 1) * self.row_step + (right - left - 1) * self.column_step + 1

    @property
    def transposed(self) -> bool:
        return self.column_step > self.row_step

    def part(self, box: Box) -> "Piece":
        """The piece for a box that lies inside this one."""
        if box == self.box:
            return self
        offset = self.offset + (box.top - self.box.top) * self.row_step + (box.left - self.box.left) * self.column_step
        return new(Piece, (self.tensor, box, offset, self.row_step, self.column_step))

    def view(self, flat: Values, first: int = 0) -> Values:
        """The piece as a matrix, in an array that starts at element `first`."""
        size = flat.itemsize
        steps = (self.row_step * size, self.column_step * size)
        return np.ndarray(self.box.shape, flat.dtype, flat, (self.offset - first) * size, steps)

    def view_of_bytes(self, data: Values, origin: int, dtype: str) -> Values:
        """The piece as a matrix of bits, in bytes where the array's first element is, or would be, at `origin`."""
        _, (top, bottom, left, right), offset, row_step, column_step = self  # by position, for speed
        size = SIZE[dtype]
        steps = (row_step * size, column_step * size)
        return np.ndarray((bottom - top, right - left), BITS[dtype], data, origin + offset * size, steps)

    def between(self, start: int, stop: int) -> Iterator["Piece"]:
        """What lies in elements start to stop: whole lines, with perhaps a part of one before and after."""
        if start <= self.offset and self.end <= stop:
            yield self
            return
        # A line is a row, or a column if the piece is stored by columns.
        rows, columns = self.box.shape
        by_columns = columns > 1 and (rows == 1 or self.transposed)
        if by_columns:
            lines = columns
            width = rows
            line_step = self.column_step
            element_step = self.row_step
        else:
            lines = rows
            width = columns
            line_step = self.row_step
            element_step = self.column_step

        def elements_before(position: int) -> int:
            line, rest = divmod(max(position - self.offset, 0), line_step)
            in_line = min(-(-rest // element_step), width)
            return min(line * width + in_line, lines * width)

        top, bottom, left, right = self.box
        at = elements_before(start)
        last = elements_before(stop)
        while at < last:
            line, first = divmod(at, width)
            count = 1 if first else max((last - at) // width, 1)
            reach = min(width, first + last - at)
            if by_columns:
                box = Box(top + first, min(top + reach, bottom), left + line, min(left + line + count, right))
            else:
                box = Box(top + line, min(top + line + count, bottom), left + first, min(left + reach, right))
            yield self.part(box)
            at += count * (reach - first)


class Strip(NamedTuple):
    """Rows of a logical tensor, as every `step`th row of a fused matrix from row `at`."""

    tensor: str
    first: int
    rows: int
    at: int
    step: int = 1


def place(strips: Iterable[Strip], window: Box, offset: int = 0, steps: tuple[int, int] | None = None) -> list[Piece]:
    """The pieces of a fused matrix's window, when the window is stored from `offset` with these steps."""
    row_step, column_step = steps or (window.right - window.left, 1)
    pieces = []
    for tensor, first, rows, at, step in strips:
        low = max(-((at - window.top) // step), 0)
        high = min(-((at - window.bottom) // step), rows)
        if low < high:
            box = Box(first + low, first + high, window.left, window.right)
            start = offset + (at + low * step - window.top) * row_step
            pieces.append(Piece(tensor, box, start, row_step * step, column_step))
    return pieces


def prefixed(prefix: str, pieces: Iterable[Piece], offset: int = 0) -> list[Piece]:
    """The pieces of a layer or an expert, from those whose names are relative to it."""
    # This runs for every tensor of a model, so fields are taken by position. Padding keeps its empty name.
    return [
        new(Piece, (name and prefix + name, box, offset + at, down, across)) for name, box, at, down, across in pieces
    ]


def tiles(boxes: Sequence[Box], whole: Box) -> bool:
    """Whether the boxes cover the whole exactly once. They do just when their signed corners cancel."""
    if len(boxes) == 1:
        return boxes[0] == whole
    corners: Counter[tuple[int, int]] = Counter()
    for sign, group in ((1, boxes), (-1, [whole])):
        for top, bottom, left, right in group:
            corners[top, left] += sign
            corners[bottom, right] += sign
            corners[top, right] -= sign
            corners[bottom, left] -= sign
    return not any(corners.values())


@functools.lru_cache(256)
def covered(boxes: tuple[Box, ...], shape: Shape) -> bool:
    """`tiles`, for a tensor. Equal tensors are cut alike, and are proved once."""
    return tiles(boxes, Box.whole(*matrix(shape)))


def fills(pieces: Iterable[Piece], size: int) -> bool:
    """Whether the pieces write each of an array's elements exactly once.

    Element i stands for BASE**i modulo a prime, which makes a strided piece a product of two geometric series.
    """
    total = sum(_power(piece.offset) * _lattice(piece.box.shape, piece.row_step, piece.column_step) for piece in pieces)
    return total % _PRIME == _series(size, 1)


@functools.lru_cache(4096)
def _power(exponent: int) -> int:
    return pow(_BASE, exponent, _PRIME)


@functools.lru_cache(4096)
def _lattice(shape: tuple[int, int], row_step: int, column_step: int) -> int:
    return _series(shape[0], row_step) * _series(shape[1], column_step) % _PRIME


@functools.lru_cache(4096)
def _series(count: int, step: int) -> int:
    """The sum of BASE**(i * step) for i below `count`."""
    if not step:
        return count
    return (_power(count * step) - 1) * pow(_power(step) - 1, -1, _PRIME) % _PRIME
