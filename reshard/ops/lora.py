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
        rows = Box(box.top, box.bottom, 0, self.rank)
        columns = Box(0, self.rank, box.left, box.right)
        return self.base.needs(box) + self.b.needs(rows) + self.a.needs(columns)

    def origin(self, box: Box) -> Need | None:
        return self.base.origin(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        *_, (_, rows), (_, columns) = self.needs(box)
        # The product is summed in fp64, so that the result does not depend on the BLAS or on how the tensor is cut.
        product = floats(self.b, rows, fetch).astype(np.float64) @ floats(self.a, columns, fetch).astype(np.float64)
        delta = np.multiply(product, self.scale, out=product).astype(np.float32)
        return rounded(np.add(delta, floats(self.base, box, fetch), out=delta), self)
