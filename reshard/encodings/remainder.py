"""A master weight that is stored as its low 16 bits, as a precision-aware optimizer does. Its bf16 weight is the rest.

The low half counts as a signed number, so the master's bits are those of the weight, shifted, plus that.
"""

import functools
import typing
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reshard.dtypes import BITS, Values
from reshard.encodings.base import Component, Encoding, Fused
from reshard.errors import InputError
from reshard.model import Shape
from reshard.ops.base import Copy, Fetch, Need, Op, cast
from reshard.pieces import Box

NARROW = "int16"  # some kinds of save widen it to fp32, as whole numbers
WEIGHT = "bf16"


@dataclass(frozen=True)
class Remainder(Encoding):
    name = "remainder"
    title = "remainders"
    components = (Component("", str, (NARROW, "fp32")),)
    quantised = False
    writable = True
    completes_weight = True
    of_weight: Encoding | None = None  # the weight's own encoding, in which the two halves are

    def decode(self, stored: Sequence[Copy], dtype: str | None) -> Op:
        low, weight = stored
        master = Joined(narrowed(low), weight)
        if self.of_weight:
            return self.of_weight.decode([typing.cast(Copy, master)], dtype or master.dtype)
        return cast(master, dtype)

    def encode(self, values: Op, shape: Shape, dtype: str, fused: Fused) -> list[Op]:
        if self.of_weight:
            [values] = self.of_weight.encode(values, shape, "fp32", fused)
        low = values.low if isinstance(values, Joined) else LowHalf(values)
        return [cast(low, dtype)]


@functools.cache
def remainder(of_weight: Encoding | None) -> Remainder:
    """One object for all the masters that are stored alike."""
    return Remainder(of_weight)


def narrowed(low: Copy) -> Op:
    """Stored remainders in int16."""
    return low if low.dtype == NARROW else Narrowed(low)


def could_be_widened(values: Values) -> bool:
    """Whether int16 holds each of these fp32 values exactly."""
    return bool(np.array_equal(_in_int16(values), values))


def _in_int16(values: Values) -> Values:
    with np.errstate(invalid="ignore"):
        return values.astype(np.int16)


@dataclass(frozen=True, slots=True)
class Narrowed(Op):
    """Remainders that were widened to fp32."""

    wide: Copy
    dtype: str = NARROW

    def needs(self, box: Box) -> list[Need]:
        return self.wide.needs(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        values = self.wide.apply(box, fetch).view(np.float32)
        low = _in_int16(values)
        if not np.array_equal(low, values):
            raise InputError(
                f"{self.wide.ref.tensor} should hold remainders, which are whole numbers of 16 bits, and does not. "
                "Use another save, or convert the weights alone: --optimizer drop."
            )
        return low.view(BITS[NARROW])


@dataclass(frozen=True, slots=True)
class Joined(Op):
    """The master weight, from its two halves."""

    low: Op
    weight: Copy
    dtype: str = "fp32"

    def needs(self, box: Box) -> list[Need]:
        return self.low.needs(box) + self.weight.needs(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        bits = np.left_shift(self.weight.apply(box, fetch), 16, dtype=np.int32)
        bits += self.low.apply(box, fetch).view(np.int16)
        return bits.view(BITS["fp32"])


@dataclass(frozen=True, slots=True)
class LowHalf(Op):
    """The remainders of whole master weights."""

    master: Op
    dtype: str = NARROW

    def needs(self, box: Box) -> list[Need]:
        return self.master.needs(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return self.master.apply(box, fetch).astype(BITS[NARROW])
