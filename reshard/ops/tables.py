"""New rows of an embedding or a head, each the mean of the old ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reshard import kernels
from reshard.dtypes import Values
from reshard.errors import InputError
from reshard.ops.base import Fetch, Need, Op, ValuesOf, floats, for_kernel, rounded
from reshard.pieces import Box, Shape

# The kernel takes sums in two whole numbers, so that they do not depend on how the rows are shared out.
_HIGH = 2.0**20
_LOW = 2.0**30
_LIMIT = 2.0**20


@dataclass(frozen=True)
class NewRows:
    shape: Shape  # the old one

    def __call__(self, base: Op, operands: Sequence[ValuesOf], dtype: str) -> Op:
        return Grown(base, self.shape, dtype)


@dataclass(frozen=True, slots=True)
class Grown(Op):
    base: Op
    shape: Shape
    dtype: str
    mean: bytes | None = None  # in fp32. A pass before the move measures it

    def needs(self, box: Box) -> list[Need]:
        old = self._old_part(box)
        return self.base.needs(old) if old else []

    def origin(self, box: Box) -> Need | None:
        old = self._old_part(box)
        return self.base.origin(old) if old else None

    def apply(self, box: Box, fetch: Fetch) -> Values:
        assert self.mean is not None, "it must be measured first"
        values = np.empty(box.shape, np.float32)
        first_new = max(self.shape[0] - box.top, 0)
        values[first_new:] = np.frombuffer(self.mean, np.float32)[box.left : box.right]
        if old := self._old_part(box):
            values[old.within(box)] = floats(self.base, old, fetch)
        return rounded(values, self)

    def mean_of(self, sums: Values) -> bytes:
        """The mean row in fp32, from the total of every box's ColumnSums."""
        high, low = sums
        mean = (high + low / _LOW) / _HIGH / self.shape[0]
        return bytes(mean.astype(np.float32).tobytes())

    def _old_part(self, box: Box) -> Box | None:
        return box.overlap(Box.whole(*self.shape))


@dataclass(frozen=True, slots=True)
class ColumnSums(Op):
    """For any box, its share of the sums of all the columns."""

    inner: Op
    columns: int
    dtype: str = "int64"
    lean = True

    def needs(self, box: Box) -> list[Need]:
        return self.inner.needs(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        bits, dtype = for_kernel(self.inner, box, fetch)
        largest = np.empty((1, 1), np.float32)
        kernels.loops.largest(bits, dtype, bits.shape, largest)
        if not largest[0, 0] < _LIMIT:
            raise InputError(f"{self.inputs[0].tensor} holds NaN or huge values, so its rows have no useful mean.")
        sums = np.zeros((2, self.columns), np.int64)
        kernels.loops.column_sums(bits, dtype, sums[:, box.left : box.right])
        return sums
