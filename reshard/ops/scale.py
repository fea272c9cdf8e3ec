"""Multiply a tensor by a constant."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from reshard import kernels
from reshard.dtypes import Values
from reshard.ops.base import Fetch, InPlace, Need, Op, ValuesOf, for_kernel, round_into
from reshard.pieces import Box


@dataclass(frozen=True)
class Times:
    factor: float

    def __call__(self, base: Op, operands: Sequence[ValuesOf], dtype: str) -> Op:
        return Scale(base, self.factor, dtype)


@dataclass(frozen=True, slots=True)
class Scale(InPlace):
    base: Op
    factor: float
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return self.base.needs(box)

    def origin(self, box: Box) -> Need | None:
        return self.base.origin(box)

    def make(self, box: Box, fetch: Fetch, out: Values) -> None:
        values, dtype = for_kernel(self.base, box, fetch)
        round_into(out, self, functools.partial(kernels.loops.add, values, dtype, self.factor, None))
