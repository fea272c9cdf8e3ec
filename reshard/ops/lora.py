"""Merge a LoRA adapter: W + scale * B A."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from reshard import kernels
from reshard.dtypes import Values
from reshard.ops.base import Fetch, InPlace, Need, Op, ValuesOf, floats, for_kernel, round_into
from reshard.pieces import Box


@dataclass(frozen=True)
class Lora:
    rank: int
    scale: float

    def __call__(self, base: Op, operands: Sequence[ValuesOf], dtype: str) -> Op:
        a, b = operands
        return Merge(a(None), b(None), self.rank, self.scale, base, dtype)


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
