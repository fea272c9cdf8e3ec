"""What an operation is, and the two simplest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from reshard.dtypes import BITS, Values, numeric
from reshard.errors import InputError
from reshard.pieces import Box

Fetch = Callable[[str, Box], Values]  # the bits of a box of a stored tensor


class Op(Protocol):
    """How any box of a tensor is made from stored tensors."""

    @property
    def dtype(self) -> str: ...

    def needs(self, box: Box) -> list[tuple[str, Box]]:
        """The stored boxes that this box is made from, the weight itself first."""

    def apply(self, box: Box, fetch: Fetch) -> Values:
        """The box's bits."""


@dataclass(frozen=True, slots=True)
class Copy:
    tensor: str
    dtype: str

    def needs(self, box: Box) -> list[tuple[str, Box]]:
        return [(self.tensor, box)]

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return fetch(self.tensor, box)


@dataclass(frozen=True, slots=True)
class Cast:
    inner: Op
    dtype: str

    def needs(self, box: Box) -> list[tuple[str, Box]]:
        return self.inner.needs(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return rounded(floats(self.inner, box, fetch), self.dtype, self.needs(box)[0][0])


def floats(op: Op, box: Box, fetch: Fetch) -> Values:
    """The box's values in fp32."""
    return op.apply(box, fetch).view(numeric(op.dtype)).astype(np.float32, copy=False)


def rounded(values: Values, dtype: str, tensor: str) -> Values:
    """The bits of the nearest values in another type. A finite value never becomes infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(numeric(dtype), copy=False)
    if dtype == "fp16" and (lost := np.isinf(result)).any() and np.isfinite(values[lost]).any():
        raise InputError(f"{tensor} holds values that are too large for fp16. Use --dtype bf16 or fp32.")
    return result.view(BITS[dtype])
