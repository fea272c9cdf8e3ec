"""Merge a LoRA adapter: W + scale * B A."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reshard.dtypes import Values
from reshard.ops.base import Fetch, Need, Op, ValuesOf, floats, rounded
from reshard.pieces import Box


@dataclass(frozen=True)
class Lora:
    rank: int
    scale: float

    def __call__(self, base: Op, operands: Sequence[ValuesOf], dtype: str) -> Op:
        a, b = operands
        return Merge(a(None), b(None), self.rank, self.scale, base, dtype)


@dataclass(frozen=True, slots=True)
class Merge(Op):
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

    def apply(self, box: Box, fetch: Fetch) -> Values:
        # The product is summed in fp64, so that the result does not depend on the BLAS or on how the tensor is cut.
        b = floats(self.b, self._of_b(box), fetch).astype(np.float64)
        a = floats(self.a, self._of_a(box), fetch).astype(np.float64)
        product = b @ a
        product *= self.scale
        merged = product.astype(np.float32)
        merged += floats(self.base, box, fetch)
        return rounded(merged, self)

    def _of_a(self, box: Box) -> Box:
        return Box(0, self.rank, box.left, box.right)

    def _of_b(self, box: Box) -> Box:
        return Box(box.top, box.bottom, 0, self.rank)
