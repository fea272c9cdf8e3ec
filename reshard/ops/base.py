"""What an operation is, and the simplest."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from reshard import kernels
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
    warns_of_rounding: ClassVar[bool] = False  # nobody asked for what it rounds, so `rounding` is reported

    @abstractmethod
    def needs(self, box: Box) -> list[Need]:
        """The stored boxes that this box is made from, the weight itself first."""

    @abstractmethod
    def apply(self, box: Box, fetch: Fetch) -> Values:
        """The box's bits."""

    def apply_into(self, box: Box, fetch: Fetch, out: Values) -> Values:
        """Fill `out`, which may have any strides. Returns the bits, where they are quickest to read again."""
        kernels.copy(out, bits := self.apply(box, fetch))
        return bits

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

    def moved(self, module: str, to: str) -> Self:
        """The same operation on another module's tensors."""

        def move(value: Any) -> Any:
            if isinstance(value, Op):
                return value.moved(module, to)
            if isinstance(value, Ref):
                return Ref(value.source, to + value.tensor[len(module) :])
            return tuple(map(move, value)) if type(value) is tuple else value

        return type(self)(*(move(getattr(self, name)) for name in vars(type(self))["__match_args__"]))

    @property
    def inputs(self) -> list[Ref]:
        return [ref for ref, _ in self.needs(_ANY)]


class InPlace(Op):
    """One whose kernel writes straight to the target."""

    __slots__ = ()

    @abstractmethod
    def make(self, box: Box, fetch: Fetch, out: Values) -> None:
        """Fill a matrix that has no gaps in its rows."""

    def apply(self, box: Box, fetch: Fetch) -> Values:
        self.make(box, fetch, out := np.empty(box.shape, BITS[self.dtype]))
        return out

    def apply_into(self, box: Box, fetch: Fetch, out: Values) -> Values:
        if not kernels.gapless(out):
            return super().apply_into(box, fetch, out)
        self.make(box, fetch, out)
        return out


@dataclass(frozen=True, slots=True)
class Copy(Op):
    ref: Ref
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return [(self.ref, box)]

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return fetch(self.ref, box)


@dataclass(frozen=True, slots=True)
class Cast(InPlace):
    inner: Op
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return self.inner.needs(box)

    def make(self, box: Box, fetch: Fetch, out: Values) -> None:
        bits, dtype = self.inner.apply(box, fetch), self.inner.dtype
        if self.dtype in INTEGERS:
            np.copyto(out.view(self.dtype), bits.view(numeric(dtype)), "unsafe")
        elif dtype in kernels.TYPES:
            _round(bits, dtype, out, self)
        else:
            _round(_widened(bits, dtype), "fp32", out, self)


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
    return _widened(op.apply(box, fetch), op.dtype)


def rounded(values: Values, op: Op) -> Values:
    """The bits of the values of the operation's type that are nearest to this fp32 matrix."""
    if op.dtype == "fp32":
        return values.view(BITS["fp32"])
    _round(values, "fp32", out := np.empty(values.shape, BITS[op.dtype]), op)
    return out


def too_large(op: Op) -> InputError:
    return InputError(f"{op.inputs[0].tensor} holds values that are too large for fp16. Use --dtype bf16 or fp32.")


def _widened(bits: Values, dtype: str) -> Values:
    if dtype == "fp32" or dtype not in kernels.TYPES:
        return bits.view(numeric(dtype)).astype(np.float32, copy=False)
    kernels.loops.cast(kernels.rows(bits), dtype, out := np.empty(bits.shape, BITS["fp32"]), "fp32")
    return out.view(np.float32)


def _round(bits: Values, dtype: str, out: Values, op: Op) -> None:
    if op.dtype not in kernels.TYPES:
        np.copyto(out.view(numeric(op.dtype)), _widened(bits, dtype), "unsafe")
    elif kernels.loops.cast(kernels.rows(bits), dtype, out, op.dtype):
        raise too_large(op)
