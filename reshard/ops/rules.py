"""How each library chooses a block's scale from its largest magnitude. All arithmetic is in fp32."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from reshard import kernels
from reshard.dtypes import BITS, Values
from reshard.ops.dequantise import e4m3_values

F32 = np.float32
TINY = np.finfo(F32).tiny
_ONE = np.ones((1, 1), F32)


@dataclass(frozen=True)
class ScaleRule(ABC):
    dtype: str  # of the stored scales
    two_level: ClassVar[bool] = False  # it also needs the largest magnitude of the whole tensor

    @abstractmethod
    def scales(self, largest: Values, whole: F32) -> tuple[Values, Values]:
        """The bits that are stored, and the positive numbers that the values are divided by."""

    @property
    def through_bf16(self) -> bool:
        """Whether a quotient is rounded to bf16 on its way to a code, as in a library that computes in that."""
        return False


@dataclass(frozen=True)
class TwoLevelRule(ScaleRule):
    """One with a scale for the whole tensor, above those of its blocks."""

    two_level = True

    @abstractmethod
    def overall(self, whole: F32) -> F32:
        """The scale of the whole tensor."""


@dataclass(frozen=True)
class Ratio(ScaleRule):
    """The largest magnitude becomes the largest code. In half precision, as compressed-tensors does it."""

    def scales(self, largest: Values, whole: F32) -> tuple[Values, Values]:
        if self.dtype == "fp32":
            exact = np.maximum(largest / F32(448), TINY)
            return exact.view(BITS["fp32"]), exact
        least = TINY if self.dtype == "bf16" else F32(2**-24)
        exact = np.maximum(largest / F32(448), least)
        return _stored(np.where(largest > 0, exact, F32(2**-7)), self.dtype)

    @property
    def through_bf16(self) -> bool:
        return self.dtype == "bf16"


@dataclass(frozen=True)
class Sevenths(ScaleRule):
    """Kimi's grid, which gives back the codes of weights that were on it. It divides by the unrounded scale."""

    def scales(self, largest: Values, whole: F32) -> tuple[Values, Values]:
        exact = np.maximum(largest / F32(7), F32(1e-10))
        bits, _ = _stored(exact, self.dtype)
        return bits, exact


@dataclass(frozen=True)
class PowerAbove(ScaleRule):
    """The least power of two with which nothing is clamped."""

    top: float  # the largest code
    if_zero: int  # the exponent's byte for a block of zeros

    def scales(self, largest: Values, whole: F32) -> tuple[Values, Values]:
        bits = (largest / F32(self.top)).view(np.uint32)
        exponents = (bits + np.uint32(0x7FFFFF)) >> 23  # any bit of the mantissa carries into the exponent
        exponents = _overwritten(exponents, 0, where=bits <= 1 << 22)  # 2**-127, the least scale, is subnormal
        exponents = _overwritten(exponents, self.if_zero, where=largest == 0)
        return _powers(exponents, largest, self.dtype)


@dataclass(frozen=True)
class PowerNear(ScaleRule):
    """compressed-tensors' power of two, which rounds up from 1.75. FP4 codes can be clamped."""

    below: int  # the largest code's exponent

    def scales(self, largest: Values, whole: F32) -> tuple[Values, Values]:
        exponents = (largest.view(np.uint32) + np.uint32(1 << 21)) >> 23
        return _powers(np.maximum(exponents, self.below) - self.below, largest, self.dtype)


@dataclass(frozen=True)
class TimesOverall(TwoLevelRule):
    """ModelOpt's NVFP4: an e4m3 scale, times that of the tensor."""

    def overall(self, whole: F32) -> F32:
        return max(whole / F32(6 * 448), TINY) if whole else F32(1)

    def scales(self, largest: Values, whole: F32) -> tuple[Values, Values]:
        overall = self.overall(whole)
        exact = np.maximum(largest / (6 * overall), F32(2**-9))
        codes = _e4m3(_overwritten(exact, 1, where=largest == 0))
        return codes, e4m3_values(codes) * overall


@dataclass(frozen=True)
class OverOverall(TwoLevelRule):
    """compressed-tensors' NVFP4: an e4m3 scale, over that of the tensor."""

    def overall(self, whole: F32) -> F32:
        if not whole:
            return F32(1)
        inverse = _in_bf16(_ONE / max(whole, F32(2**-100)))
        return F32(_in_bf16(inverse * F32(6 * 448))[0, 0])

    def scales(self, largest: Values, whole: F32) -> tuple[Values, Values]:
        overall = self.overall(whole)
        codes = _e4m3(overall * _in_bf16(largest / F32(6)))
        codes[codes == 0] = 0x20  # 1/8
        return codes, e4m3_values(codes) / overall


def _overwritten(values: Values, other: int, where: Values) -> Values:
    """The same array, with some values replaced. Where those are rare, this is several times as fast as np.where."""
    np.copyto(values, other, where=where)
    return values


def _stored(values: Values, dtype: str) -> tuple[Values, Values]:
    """The bits in this type, and their values."""
    if dtype == "fp32":
        return values.view(BITS[dtype]), values
    bits = np.empty(values.shape, BITS[dtype])
    rounded = np.empty(values.shape, F32)
    kernels.loops.cast(values.view(BITS["fp32"]), "fp32", bits, dtype)
    kernels.loops.cast(bits, dtype, rounded.view(BITS["fp32"]), "fp32")
    return bits, rounded


def _in_bf16(values: Values) -> Values:
    _, rounded = _stored(values, "bf16")
    return rounded


def _powers(exponents: Values, largest: Values, dtype: str) -> tuple[Values, Values]:
    """The stored scales and the divisors, for these exponents of E8M0."""
    shifted = exponents.astype(np.uint32, copy=False) << 23
    values = np.maximum(shifted, np.uint32(1 << 22)).view(F32)  # the byte 0 is 2**-127, and not zero
    if dtype in kernels.TYPES:
        bits, _ = _stored(values, dtype)
    else:
        bits = exponents.astype(np.uint8)
    return bits, _overwritten(values.copy(), 1, where=largest == 0)  # dividing by a subnormal is slow


def _e4m3(values: Values) -> Values:
    codes = np.empty(values.shape, np.uint8)
    kernels.loops.encode(values, "fp32", _ONE, values.shape, None, False, codes)
    return codes
