"""An array that a trainer's ranks hold in shards."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from reshard.containers.blob import Blob, Shape, new, row_major
from reshard.dtypes import SIZE


class ShardRun(NamedTuple):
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
    runs: list[ShardRun]  # by their starts

    @classmethod
    def of_chunks(cls, dtype: str, shape: Shape, chunks: Iterable[tuple[Shape, Blob]]) -> "Sharded":
        """From boxes, each with its offsets."""
        runs: list[ShardRun] = []
        for offsets, blob in chunks:
            if 0 not in blob.shape:
                runs += _runs(shape, offsets, blob)
        runs.sort(key=attrgetter("start"))
        return cls(dtype, shape, runs)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * SIZE[self.dtype]

    def near(self, start: int, stop: int) -> list[ShardRun]:
        """At least the runs that reach between these elements."""
        starts, reach = self._index
        return self.runs[bisect.bisect_right(starts, start - reach) : bisect.bisect_left(starts, stop)]

    def unrolled(self, run: ShardRun) -> list[ShardRun]:
        """One run for each of its lines."""
        if run.lines == 1:
            return [run]
        start, length, blob, at, lines = run
        return [ShardRun(start + line * self.shape[-1], length, blob, at + line * length) for line in range(lines)]

    @functools.cached_property
    def _index(self) -> tuple[list[int], int]:
        spans = (run.length if run.lines == 1 else run.lines * self.shape[-1] for run in self.runs)
        return [run.start for run in self.runs], max(spans, default=0)


Array = Blob | Sharded
Arrays = Mapping[str, Array]


def blobs(array: Array) -> list[Blob]:
    return [array] if isinstance(array, Blob) else list(dict.fromkeys(run.blob for run in array.runs))


def _runs(whole: Shape, offsets: Shape, blob: Blob) -> Iterator[ShardRun]:
    """The runs of the whole array that a box holds."""
    shape = blob.shape
    if shape[1:] == whole[1:]:
        start = offsets[0] * math.prod(shape[1:]) if shape else 0
        yield new(ShardRun, (start, math.prod(shape), blob, 0, 1))
        return
    cut = max(axis for axis, size in enumerate(shape) if size < whole[axis])
    steps = row_major(whole)
    outer = cut  # how many axes are walked, with a run for each index
    lines = 1
    if cut == len(shape) - 1:
        outer = cut - 1
        lines = shape[-2]
    length = math.prod(shape[cut:])
    first = sum(at * step for at, step in zip(offsets, steps, strict=True))
    for number, index in enumerate(itertools.product(*map(range, shape[:outer]))):
        start = first + sum(at * step for at, step in zip(index, steps, strict=False))
        yield ShardRun(start, length, blob, number * lines * length, lines)
