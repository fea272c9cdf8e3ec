"""A tensor stored as its value minus one, as Megatron stores a plain norm in a model whose others are zero-centred."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from reshard.dtypes import Values
from reshard.encodings.base import Encoding, Fused
from reshard.model import Shape
from reshard.ops.base import Copy, Fetch, Need, Op, cast, floats, rounded
from reshard.pieces import Box


@dataclass(frozen=True)
class MinusOne(Encoding):
    name = "minus_one"
    title = "minus one"
    quantised = False
    writable = True
    original: str | None = field(default=None, compare=False)  # the 16-bit type that its values had, if that is known

    def decode(self, stored: Sequence[Copy], dtype: str | None) -> Op:
        # In 16 bits, adding one would lose the low bits of a small value.
        return Shift(stored[0], 1, dtype or self.original or "fp32")

    def encode(self, values: Op, shape: Shape, dtype: str, fused: Fused) -> list[Op]:
        if isinstance(values, Shift):
            # Adding one and taking it away would lose the low bits of a small value, even in fp32.
            return [cast(values.inner, dtype)]
        return [Shift(values, -1, dtype)]


@functools.cache
def minus_one(original: str | None) -> MinusOne:
    """One object for each type, since the planner tells encodings apart by identity."""
    return MinusOne(original)


@dataclass(frozen=True, slots=True)
class Shift(Op):
    inner: Op
    by: int
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return self.inner.needs(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return rounded(floats(self.inner, box, fetch) + np.float32(self.by), self)
