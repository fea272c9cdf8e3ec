"""A tensor stored as its value minus one, as Megatron stores a plain norm in a model whose others are zero-centred."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reshard.dtypes import Values
from reshard.encodings.base import Encoding, Fused
from reshard.model import Shape
from reshard.ops.base import Copy, Fetch, Need, Op, cast, floats, rounded
from reshard.pieces import Box


@dataclass(frozen=True)
class MinusOne(Encoding):
    name, title = "minus_one", "minus one"
    quantised, writable = False, True

    def decode(self, stored: Sequence[Copy], dtype: str | None) -> Op:
        return Shift(stored[0], 1, dtype or stored[0].dtype)

    def encode(self, values: Op, shape: Shape, dtype: str, fused: Fused) -> list[Op]:
        # Adding one and taking it away would lose the low bits of a small value, even in fp32.
        return [cast(values.inner, dtype) if isinstance(values, Shift) else Shift(values, -1, dtype)]


@dataclass(frozen=True, slots=True)
class Shift(Op):
    inner: Op
    by: int
    dtype: str
    warns_of_rounding = True

    def needs(self, box: Box) -> list[Need]:
        return self.inner.needs(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return rounded(floats(self.inner, box, fetch) + np.float32(self.by), self)

    def rounding(self, box: Box, fetch: Fetch) -> float:
        before, after = (floats(op, box, fetch).astype(np.float64) for op in (self.inner, self))
        finite = np.isfinite(before)
        return float(np.abs(after[finite] - self.by - before[finite]).max(initial=0))
