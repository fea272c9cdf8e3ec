"""MXFP4: two 4-bit codes a byte, the low half first, and a power of two for each 32 along a row."""

from dataclasses import dataclass

import numpy as np

from reshard.dtypes import Values
from reshard.ops.base import Fetch, rounded
from reshard.pieces import Box

GROUP = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEVELS = np.array([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], np.float32)
_PAIRS = np.stack([_LEVELS[np.arange(256) & 15], _LEVELS[np.arange(256) >> 4]], axis=1)


@dataclass(frozen=True, slots=True)
class Unpack:
    codes: str
    exponents: str
    dtype: str

    def needs(self, box: Box) -> list[tuple[str, Box]]:
        left, right = box.left // GROUP, -(-box.right // GROUP)
        codes = Box(box.top, box.bottom, left * GROUP // 2, right * GROUP // 2)
        return [(self.codes, codes), (self.exponents, Box(box.top, box.bottom, left, right))]

    def apply(self, box: Box, fetch: Fetch) -> Values:
        codes, exponents = (fetch(*need) for need in self.needs(box))
        values = _PAIRS.take(codes, axis=0).reshape(*exponents.shape, GROUP)
        with np.errstate(over="ignore"):
            np.ldexp(values, exponents[..., None].astype(np.int32) - 127, out=values)
        first = box.left % GROUP
        return rounded(values.reshape(len(values), -1)[:, first : first + box.shape[1]], self.dtype, self.codes)
