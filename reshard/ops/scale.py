"""Multiply a tensor by a constant."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reshard.dtypes import Values
from reshard.ops.base import Fetch, Need, Op, ValuesOf, floats, rounded
from reshard.pieces import Box


@dataclass(frozen=True)
class Times:
    factor: float

    def __call__(self, base: Op, operands: Sequence[ValuesOf], dtype: str) -> Op:
        return Scale(base, self.factor, dtype)


@dataclass(frozen=True, slots=True)
class Scale(Op):
    base: Op
    factor: float
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return self.base.needs(box)

    def origin(self, box: Box) -> Need | None:
        return self.base.origin(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        with np.errstate(invalid="ignore", over="ignore"):  # the read-back names values that are not finite
            product = floats(self.base, box, fetch) * np.float32(self.factor)
        return rounded(product, self)
