"""What an operation is, and the simplest."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from reshard import kernels
from reshard.dtypes import BITS, INTEGERS, Values, numeric
from reshard.errors import InputError
from reshard.pieces import Box, new


class Ref(NamedTuple):
    """A stored tensor, in one of a job's sources."""

    source: str
    tensor: str


T = TypeVar("T")
Need = tuple[Ref, Box]
Fetch = Callable[[Ref, Box], Values]  # the bits of a box of a stored tensor
_ANY = Box.whole(1, 1)


@dataclass(frozen=True)
class Distance:
    """Of some values from others."""

    largest: float
    squared_error: float = 0.0
    squared_norm: float = 0.0
    unequal: int = 0

    def __add__(self, other: "Distance") -> "Distance":
        return Distance(
            max(self.largest, other.largest),
            self.squared_error + other.squared_error,
            self.squared_norm + other.squared_norm,
            self.unequal + other.unequal,
        )

    @property
    def relative(self) -> float:
        return math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else math.inf

    def to_dict(self) -> dict[str, Any]:
        """None where one side is not finite, or the first is all zero: JSON has no infinity."""
        errors = {"max_error": self.largest, "relative_error": self.relative}
        return {key: value if math.isfinite(value) else None for key, value in errors.items()}


class Made(NamedTuple):
    bits: Values  # where they are quickest to read again
    error: Distance | None = None  # if the operation measures one
    also: tuple["Op", Box, Values] | None = None  # another's bits, that were worked out on the way


class Op(ABC):
    """How any box of a tensor is made from stored tensors. Each is a frozen dataclass."""

    __slots__ = ()
    dtype: str
    reduces: ClassVar[bool] = False  # an element depends on its neighbours, so it is cut only by `band_rows`
    lean: ClassVar[bool] = False  # its native kernels make no temporaries, so its bands can be larger

    @abstractmethod
    def needs(self, box: Box) -> list[Need]:
        """The stored boxes that this box is made from, the weight itself first."""

    @abstractmethod
    def apply(self, box: Box, fetch: Fetch) -> Values:
        """The box's bits."""

    def apply_into(self, box: Box, fetch: Fetch, out: Values) -> Made:
        """Fill `out`, which may have any strides."""
        bits = self.apply(box, fetch)
        kernels.copy(out, bits)
        return new(Made, (bits, None, None))

    def origin(self, box: Box) -> Need | None:
        """The stored elements that count towards the source's digest with this box, and with no other."""
        return self.needs(box)[0]

    def band_rows(self, source_rows: int) -> int:
        """How many of its rows to make at once, from about this many of the source's."""
        return source_rows

    def scratch_bytes(self) -> int:
        """The memory that it needs however small a band is."""
        return 0

    def rebuilt(self, change: Callable[[Any], Any]) -> Self:
        """With this change made to each reference and operation that it holds, the innermost first."""

        def visit(value: Any) -> Any:
            kind = type(value)
            if kind is tuple:
                return tuple(map(visit, value))
            if kind is Ref:
                return change(value)
            if Op in kind.__mro__:  # isinstance is slow with an ABC, and a large plan has very many
                return value.rebuilt(change)
            return value

        field_names = vars(type(self))["__match_args__"]
        fields = [visit(getattr(self, name)) for name in field_names]
        changed: Self = change(type(self)(*fields))
        return changed

    def moved(self, module: str, to: str) -> Self:
        """The same operation on another module's tensors."""

        def move(value: Any) -> Any:
            if type(value) is Ref:
                return Ref(value.source, to + value.tensor[len(module) :])
            return value

        return self.rebuilt(move)

    def within(self, kind: type[T]) -> list[T]:
        """The references or operations of this kind that it holds, itself included."""
        seen: list[Any] = []

        def note(value: Any) -> Any:
            seen.append(value)
            return value

        self.rebuilt(note)
        return [value for value in seen if type(value) is kind]

    @property
    def inputs(self) -> list[Ref]:
        return [ref for ref, _ in self.needs(_ANY)]


ValuesOf = Callable[[str | None], Op]  # a tensor's values in this type. None keeps a plain tensor's own


class Formula(Protocol):
    """What an update computes. It names no tensor, so equal layers share it."""

    def __call__(self, base: Op, operands: Sequence[ValuesOf], dtype: str) -> Op:
        """`base` gives the values so far, in fp32."""


class InPlace(Op):
    """One whose kernel writes straight to the target."""

    __slots__ = ()
    lean = True

    @abstractmethod
    def make(self, box: Box, fetch: Fetch, out: Values) -> Made | None:
        """Fill a matrix that has no gaps in its rows."""

    def apply(self, box: Box, fetch: Fetch) -> Values:
        out = np.empty(box.shape, BITS[self.dtype])
        self.make(box, fetch, out)
        return out

    def apply_into(self, box: Box, fetch: Fetch, out: Values) -> Made:
        bits = out if kernels.gapless(out) else np.empty(out.shape, out.dtype)
        made = self.make(box, fetch, bits)
        if bits is not out:
            kernels.copy(out, bits)
        return made or Made(bits)


@dataclass(frozen=True, slots=True)
class Copy(Op):
    ref: Ref
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return [(self.ref, box)]

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return fetch(self.ref, box)

    def moved(self, module: str, to: str) -> Self:
        """As any operation's, in a tenth of the time: nearly every tensor of a model is copied."""
        source, tensor = self.ref
        return type(self)(new(Ref, (source, to + tensor[len(module) :])), self.dtype)


@dataclass(frozen=True, slots=True)
class Cast(InPlace):
    inner: Op
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return self.inner.needs(box)

    def make(self, box: Box, fetch: Fetch, out: Values) -> None:
        bits = self.inner.apply(box, fetch)
        dtype = self.inner.dtype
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


@dataclass(frozen=True, slots=True)
class Literal(Op):
    """A few values that the plan itself holds."""

    data: bytes
    columns: int
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return []

    def origin(self, box: Box) -> None:
        """It is made from nothing."""

    def apply(self, box: Box, fetch: Fetch) -> Values:
        whole = np.frombuffer(self.data, BITS[self.dtype]).reshape(-1, self.columns)
        return whole[box.top : box.bottom, box.left : box.right]


def cast(op: Op, dtype: str | None) -> Op:
    return op if dtype is None or dtype == op.dtype else Cast(op, dtype)


def unwidened(op: Op) -> Op:
    """The operation without a last cast to fp32, for a kernel, which widens as it loads."""
    if isinstance(op, Cast) and op.dtype == "fp32" and op.inner.dtype in kernels.TYPES:
        return op.inner
    return op


def for_kernel(op: Op, box: Box, fetch: Fetch) -> tuple[Values, str]:
    """The box's bits as a kernel takes them, and their type."""
    op = unwidened(op)
    if op.dtype in kernels.TYPES:
        return kernels.rows(op.apply(box, fetch)), op.dtype
    return kernels.rows(floats(op, box, fetch)).view(BITS["fp32"]), "fp32"


def floats(op: Op, box: Box, fetch: Fetch) -> Values:
    """The box's values in fp32."""
    return _widened(op.apply(box, fetch), op.dtype)


def rounded(values: Values, op: Op) -> Values:
    """The bits of the values of the operation's type that are nearest to this fp32 matrix."""
    if op.dtype == "fp32":
        return values.view(BITS["fp32"])
    out = np.empty(values.shape, BITS[op.dtype])
    _round(values, "fp32", out, op)
    return out


def round_into(out: Values, op: Op, kernel: Callable[[Values, str], bool]) -> None:
    """Have a kernel write the operation's bits. It is given where and in which type, and says if fp16 overflowed."""
    if op.dtype not in kernels.TYPES:
        wide = np.empty(out.shape, BITS["fp32"])
        kernel(wide, "fp32")
        np.copyto(out.view(numeric(op.dtype)), wide.view(np.float32), "unsafe")
    elif kernel(out, op.dtype):
        raise too_large(op)


def too_large(op: Op) -> InputError:
    return InputError(f"{op.inputs[0].tensor} holds values that are too large for fp16. Use --dtype bf16 or fp32.")


def _widened(bits: Values, dtype: str) -> Values:
    if dtype == "fp32" or dtype not in kernels.TYPES:
        return bits.view(numeric(dtype)).astype(np.float32, copy=False)
    out = np.empty(bits.shape, BITS["fp32"])
    kernels.loops.cast(kernels.rows(bits), dtype, out, "fp32")
    return out.view(np.float32)


def _round(bits: Values, dtype: str, out: Values, op: Op) -> None:
    round_into(out, op, functools.partial(kernels.loops.cast, kernels.rows(bits), dtype))
