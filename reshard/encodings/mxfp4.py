"""MXFP4: two 4-bit codes a byte, the low half first, and a power of two for each 32 along a row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reshard.dtypes import Values
from reshard.encodings.base import Component, Encoding
from reshard.model import Shape, Weight, matrix
from reshard.ops.base import Copy, Fetch, Need, Op, rounded
from reshard.pieces import Box

GROUP = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEVELS = np.array([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], np.float32)
_PAIRS = np.stack([_LEVELS[np.arange(256) & 15], _LEVELS[np.arange(256) >> 4]], axis=1)


@dataclass(frozen=True)
class Mxfp4(Encoding):
    name, title = "mxfp4", "MXFP4"
    components = (
        Component("#codes", "{}_blocks".format, ("uint8",), GROUP // 2),
        Component("#exponents", "{}_scales".format, ("uint8",)),
    )
    upright = True

    def decode(self, stored: Sequence[Copy], dtype: str | None) -> Op:
        return Unpack(stored[0], stored[1], dtype or "bf16")

    def shapes(self, shape: Shape) -> list[Shape]:
        rows, columns = matrix(shape)
        return [(rows, columns // 2), (rows, columns // GROUP)]

    def covers(self, weight: Weight) -> bool:
        return weight.quantisable and ".experts." in weight.name


@dataclass(frozen=True, slots=True)
class Unpack(Op):
    codes: Copy
    exponents: Copy
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        left, right = box.left // GROUP, -(-box.right // GROUP)
        codes = Box(box.top, box.bottom, left * GROUP // 2, right * GROUP // 2)
        return self.codes.needs(codes) + self.exponents.needs(Box(box.top, box.bottom, left, right))

    def origin(self, box: Box) -> Need | None:
        """A byte goes with the first of its two elements."""
        return self.codes.origin(Box(box.top, box.bottom, -(-box.left // 2), -(-box.right // 2)))

    def apply(self, box: Box, fetch: Fetch) -> Values:
        codes, exponents = (fetch(*need) for need in self.needs(box))
        values = _PAIRS.take(codes, axis=0).reshape(*exponents.shape, GROUP)
        with np.errstate(over="ignore"):
            np.ldexp(values, exponents[..., None].astype(np.int32) - 127, out=values)
        first = box.left % GROUP
        return rounded(values.reshape(len(values), -1)[:, first : first + box.shape[1]], self)
