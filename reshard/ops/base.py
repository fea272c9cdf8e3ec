"""What an operation is, and the simplest."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from reshard.dtypes import BITS, INTEGERS, Values, numeric
from reshard.errors import InputError
from reshard.pieces import Box


class Ref(NamedTuple):
    """A stored tensor, in one of a job's sources."""

    source: str
    tensor: str


Need = tuple[Ref, Box]
Fetch = Callable[[Ref, Box], Values]  # the bits of a box of a stored tensor
_ANY = Box.whole(1, 1)


class Op(ABC):
    """How any box of a tensor is made from stored tensors. Each is a frozen dataclass."""

    __slots__ = ()
    dtype: str
    reduces: ClassVar[bool] = False  # an element depends on its neighbours, so it is cut only by `band_rows`
    writes_in_place: ClassVar[bool] = False  # `apply_into` saves a copy
    warns_of_rounding: ClassVar[bool] = False  # nobody asked for what it rounds, so `rounding` is reported

    @abstractmethod
    def needs(self, box: Box) -> list[Need]:
        """The stored boxes that this box is made from, the weight itself first."""

    @abstractmethod
    def apply(self, box: Box, fetch: Fetch) -> Values:
        """The box's bits."""

    def apply_into(self, box: Box, fetch: Fetch, out: Values) -> Values:
        out[...] = self.apply(box, fetch)
        return out

    def origin(self, box: Box) -> Need | None:
        """The stored elements that count towards the source's digest with this box, and with no other."""
        return self.needs(box)[0]

    def band_rows(self, source_rows: int) -> int:
        """How many of its rows to make at once, from about this many of the source's."""
        return source_rows

    def scratch_bytes(self) -> int:
        """The memory that it needs however small a band is."""
        return 0

    def rounding(self, box: Box, fetch: Fetch) -> float:
        """The largest change to a value."""
        raise NotImplementedError

    @property
    def inputs(self) -> list[Ref]:
        return [ref for ref, _ in self.needs(_ANY)]


@dataclass(frozen=True, slots=True)
class Copy(Op):
    ref: Ref
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return [(self.ref, box)]

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return fetch(self.ref, box)


@dataclass(frozen=True, slots=True)
class Cast(Op):
    inner: Op
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return self.inner.needs(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        if self.dtype in INTEGERS:
            return (
                self.inner.apply(box, fetch).view(numeric(self.inner.dtype)).astype(self.dtype).view(BITS[self.dtype])
            )
        return rounded(floats(self.inner, box, fetch), self)


@dataclass(frozen=True, slots=True)
class Constant(Op):
    anchor: Copy  # work is ordered by what it reads, so this reads one element
    value: float
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return self.anchor.needs(_ANY)

    def origin(self, box: Box) -> None:
        """It is made from nothing."""

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return rounded(np.full(box.shape, self.value, np.float32), self)


def cast(op: Op, dtype: str | None) -> Op:
    return op if dtype is None or dtype == op.dtype else Cast(op, dtype)


def floats(op: Op, box: Box, fetch: Fetch) -> Values:
    """The box's values in fp32."""
    return op.apply(box, fetch).view(numeric(op.dtype)).astype(np.float32, copy=False)


def rounded(values: Values, op: Op) -> Values:
    """The bits of the nearest values in the operation's type. A finite value never becomes infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(numeric(op.dtype), copy=False)
    if op.dtype == "fp16" and (lost := np.isinf(result)).any() and np.isfinite(values[lost]).any():
        raise InputError(f"{op.inputs[0].tensor} holds values that are too large for fp16. Use --dtype bf16 or fp32.")
    return result.view(BITS[op.dtype])
