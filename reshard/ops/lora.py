"""Merge a LoRA adapter: W + scale * B A."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reshard import kernels
from reshard.dtypes import BITS, Values
from reshard.ops.base import Fetch, InPlace, Need, Op, ValuesOf, floats, for_kernel, round_into
from reshard.pieces import Box


@dataclass(frozen=True)
class Lora:
    rank: int
    scale: float
    rows: range | None = None  # where it changes only these rows of the weight. B then has no others

    def __call__(self, base: Op, operands: Sequence[ValuesOf], dtype: str) -> Op:
        a, b = (values(None) for values in operands)
        if self.rows:
            b = AmongZeros(b, self.rows.start, self.rows.stop, b.dtype)
        return Merge(a, b, self.rank, self.scale, base, dtype)


@dataclass(frozen=True, slots=True)
class AmongZeros(Op):
    """A matrix whose rows from top to bottom are another's, and whose other rows are zero."""

    inner: Op
    top: int
    bottom: int
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return self.inner.needs(self._nearest(box))

    def apply(self, box: Box, fetch: Fetch) -> Values:
        out = np.zeros(box.shape, BITS[self.dtype])
        if filled := box.overlap(box._replace(top=self.top, bottom=self.bottom)):
            out[filled.within(box)] = self.inner.apply(self._nearest(box), fetch)
        return out

    def _nearest(self, box: Box) -> Box:
        """The other's rows in this box, or else the nearest one, so that every box has the same inputs."""
        rows = self.bottom - self.top
        top = min(max(box.top - self.top, 0), rows - 1)
        bottom = max(min(box.bottom - self.top, rows), top + 1)
        return box._replace(top=top, bottom=bottom)


@dataclass(frozen=True, slots=True)
class Merge(InPlace):
    """Its kernel sums the product in one order, so the result does not depend on how the tensor is cut."""

    a: Op
    b: Op
    rank: int
    scale: float
    base: Op
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return self.base.needs(box) + self.b.needs(self._of_b(box)) + self.a.needs(self._of_a(box))

    def origin(self, box: Box) -> Need | None:
        return self.base.origin(box)

    def make(self, box: Box, fetch: Fetch, out: Values) -> None:
        b = kernels.rows(floats(self.b, self._of_b(box), fetch))
        a = kernels.rows(floats(self.a, self._of_a(box), fetch))
        weights, dtype = for_kernel(self.base, box, fetch)
        round_into(out, self, functools.partial(kernels.loops.merge, weights, dtype, b, a, self.scale))

    def _of_a(self, box: Box) -> Box:
        return Box(0, self.rank, box.left, box.right)

    def _of_b(self, box: Box) -> Box:
        return Box(box.top, box.bottom, 0, self.rank)
