"""An array that a trainer's ranks hold in shards."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reshard.containers.blob import Blob, row_major
from reshard.dtypes import SIZE
from reshard.pieces import Box, Piece, Shape, new


class Run(NamedTuple):
    """Elements of the whole array, which lie in a blob from its element `at`."""

    start: int
    length: int
    blob: Blob
    at: int = 0
    lines: int = 1  # where the last axis is cut: how many rows give this many elements each


@dataclass(frozen=True)
class Sharded:
    dtype: str
    shape: Shape
    runs: list[Run]  # by their starts

    @classmethod
    def of_chunks(cls, dtype: str, shape: Shape, chunks: Iterable[tuple[Shape, Blob]]) -> "Sharded":
        """From boxes, each with its offsets."""
        runs = [run for offsets, blob in chunks if 0 not in blob.shape for run in _runs(shape, offsets, blob)]
        return cls(dtype, shape, sorted(runs, key=lambda run: run[0]))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * SIZE[self.dtype]

    def locate(self, piece: Piece) -> Iterator[tuple[Blob, Piece]]:
        """The parts of a piece of the whole array, each as it lies in its blob."""
        for run in self.near(piece.offset, piece.end):
            if run.lines > 1 and _in_lines(piece, self.shape[-1]):
                yield from _columns(piece, run, self.shape[-1])
                continue
            for start, length, blob, at, _ in self.unrolled(run):
                for name, box, offset, down, across in piece.between(start, start + length):
                    yield blob, new(Piece, (name, box, offset - start + at, down, across))

    def near(self, start: int, stop: int) -> list[Run]:
        """At least the runs that reach between these elements."""
        starts, reach = self._index
        return self.runs[bisect.bisect_right(starts, start - reach) : bisect.bisect_left(starts, stop)]

    def unrolled(self, run: Run) -> list[Run]:
        if run.lines == 1:
            return [run]
        start, length, blob, at, lines = run
        return [Run(start + line * self.shape[-1], length, blob, at + line * length) for line in range(lines)]

    @functools.cached_property
    def _index(self) -> tuple[list[int], int]:
        spans = (run.length if run.lines == 1 else run.lines * self.shape[-1] for run in self.runs)
        return [run.start for run in self.runs], max(spans, default=0)


Array = Blob | Sharded
Arrays = Mapping[str, Array]


def blobs(array: Array) -> list[Blob]:
    return [array] if isinstance(array, Blob) else list(dict.fromkeys(run.blob for run in array.runs))


def gathered(blob: Blob, piece: Piece) -> tuple[Blob, Piece]:
    """A piece of a plain blob as a strided blob of its own, which is read without holding all that it spans."""
    size, shape = SIZE[blob.dtype], piece.box.shape
    offset, length = blob.offset + piece.offset * size, (piece.end - piece.offset) * size
    own = blob._replace(offset=offset, length=length, shape=shape, strides=piece[3:] if shape != (1, 1) else None)
    return own, Piece(piece.tensor, piece.box, 0, shape[1], 1)


def _runs(whole: Shape, offsets: Shape, blob: Blob) -> Iterator[Run]:
    shape = blob.shape
    if shape[1:] == whole[1:]:
        yield new(Run, (offsets[0] * math.prod(shape[1:]) if shape else 0, math.prod(shape), blob, 0, 1))
        return
    cut, steps = max(axis for axis, size in enumerate(shape) if size < whole[axis]), row_major(whole)
    outer, lines = (cut - 1, shape[-2]) if cut == len(shape) - 1 else (cut, 1)
    length, first = math.prod(shape[cut:]), sum(at * step for at, step in zip(offsets, steps, strict=True))
    for number, index in enumerate(itertools.product(*map(range, shape[:outer]))):
        start = first + sum(at * step for at, step in zip(index, steps, strict=False))
        yield Run(start, length, blob, number * lines * length, lines)


def _in_lines(piece: Piece, width: int) -> bool:
    """Whether each of its rows, or else each of its columns, lies within one row of the array."""
    rows, columns = piece.box.shape
    count, major, minor = (rows, piece.column_step, piece.row_step) if piece.transposed else (columns, *piece[3:])
    return major % width == 0 and piece.offset % width + (count - 1) * minor < width


def _columns(piece: Piece, run: Run, width: int) -> Iterator[tuple[Blob, Piece]]:
    first_line, first = divmod(run.start, width)
    for part in piece.between(first_line * width, (first_line + run.lines) * width):
        (top, bottom, left, right), inside = part.box, first - part.offset % width
        step = min(part.row_step, part.column_step)
        low, high = -(-inside // step), -(-(inside + run.length) // step)
        box = Box(top + low, top + high, left, right) if part.transposed else Box(top, bottom, left + low, left + high)
        if kept := part.box.overlap(box):
            line, column = divmod(part.part(kept).offset, width)
            major = max(part.row_step, part.column_step) // width * run.length
            steps = (step, major) if part.transposed else (major, step)
            yield run.blob, Piece(part.tensor, kept, run.at + (line - first_line) * run.length + column - first, *steps)
