"""Values to codes and scales."""

from dataclasses import dataclass

import numpy as np

from reshard import kernels
from reshard.dtypes import BITS, Values
from reshard.errors import InputError
from reshard.ops.base import Distance, Fetch, InPlace, Made, Need, Op
from reshard.ops.dequantise import WHOLE, Block, blocks, packing
from reshard.ops.rules import ScaleRule, TwoLevelRule
from reshard.pieces import Box, Shape

GRIDS = {("e2m1", ties): kernels.grid(range(16), 6, 1, 1, ties) for ties in ("even", "down", "up")}
GRIDS["int4", "even"] = kernels.grid([*range(8, 16), *range(8, 0, -1)], 7, 8, 3, "even")


def largest(op: Op, bits: Values, block: Block) -> Values:
    """The largest magnitude in each block of what the operation has made."""
    magnitudes = np.empty(blocks(Box.whole(*bits.shape), block).shape, np.float32)
    kernels.loops.largest(bits, op.dtype, block, magnitudes)
    if not np.isfinite(magnitudes.max()):
        raise InputError(f"{op.inputs[0].tensor} holds NaN or infinity, which no scale can cover. Use --dtype keep.")
    return magnitudes


@dataclass(frozen=True, slots=True)
class Largest(Op):
    """The largest magnitude in whole tensors, which no band can know. A pass before the move measures it."""

    tensors: tuple[tuple[Op, Shape], ...]
    value: float | None = None
    dtype: str = "fp32"

    def needs(self, box: Box) -> list[Need]:
        return []

    def apply(self, box: Box, fetch: Fetch) -> Values:
        assert self.value is not None, "it must be measured first"
        return np.full((1, 1), self.value, np.float32)


@dataclass(frozen=True, slots=True)
class Overall(Op):
    """A tensor's one scale, or the one above those of its blocks."""

    whole: Largest
    rule: ScaleRule
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return []

    def origin(self, box: Box) -> None:
        """The codes count the same elements."""

    def apply(self, box: Box, fetch: Fetch) -> Values:
        whole = self.whole.apply(box, fetch)
        if not isinstance(self.rule, TwoLevelRule):
            stored, _ = self.rule.scales(whole, whole[0, 0])
            return stored
        return np.full((1, 1), self.rule.overall(whole[0, 0]), np.float32).view(BITS["fp32"])


@dataclass(frozen=True, slots=True)
class Scales(Op):
    inner: Op
    shape: tuple[int, int]
    block: Block
    rule: ScaleRule
    whole: Largest | None
    dtype: str
    reduces = True
    lean = True

    def needs(self, box: Box) -> list[Need]:
        return self.inner.needs(self.covered(box))

    def apply(self, box: Box, fetch: Fetch) -> Values:
        values = kernels.rows(self.inner.apply(self.covered(box), fetch))
        stored, _ = self.of(values, fetch)
        return stored

    def origin(self, box: Box) -> None:
        """The codes count the same elements."""

    def band_rows(self, source_rows: int) -> int:
        return source_rows // self.block[0]

    def scratch_bytes(self) -> int:
        return 12 * self.block[0] * self.shape[1]  # a row of blocks in fp32, three times over

    def covered(self, box: Box) -> Box:
        """The values that this box of scales is for."""
        rows, columns = self.shape
        height, width = self.block
        return Box(box.top * height, min(box.bottom * height, rows), box.left * width, min(box.right * width, columns))

    def of(self, values: Values, fetch: Fetch) -> tuple[Values, Values]:
        """The stored scales of whole blocks of values, and what those values are divided by."""
        whole = self.whole.apply(Box.whole(1, 1), fetch)[0, 0] if self.whole else np.float32(0)
        return self.rule.scales(largest(self.inner, values, self.block), whole)


@dataclass(frozen=True, slots=True)
class Quantise(InPlace):
    inner: Op
    scales: Scales | Overall
    form: str
    ties: str
    dtype: str
    reduces = True

    def needs(self, box: Box) -> list[Need]:
        return self.inner.needs(self._covered(box))

    def origin(self, box: Box) -> Need | None:
        return self.inner.origin(self._values(box))

    def band_rows(self, source_rows: int) -> int:
        height = self.scales.block[0] if isinstance(self.scales, Scales) else 1
        return max(source_rows // height, 1) * height

    def make(self, box: Box, fetch: Fetch, out: Values) -> Made:
        scales = self.scales
        covered = self._covered(box)
        wanted = self._values(box)
        each = packing(self.form, self.dtype)
        values = kernels.rows(self.inner.apply(covered, fetch))
        also = None
        if isinstance(scales, Scales):
            block = scales.block
            stored, divisors = scales.of(values, fetch)
            also = scales, blocks(covered, block), stored
        else:
            whole = scales.whole.apply(box, fetch)
            block = (WHOLE, WHOLE)
            _, divisors = scales.rule.scales(whole, whole[0, 0])
        codes = out if covered == wanted else np.empty((len(values), values.shape[1] // each), out.dtype)
        grid = GRIDS.get((self.form, self.ties))
        through_bf16 = scales.rule.through_bf16
        loss = kernels.loops.encode(values, self.inner.dtype, divisors, block, grid, through_bf16, codes.view(np.uint8))
        if codes is not out:
            out[...] = codes[box.within(covered._replace(left=covered.left // each))]
        return Made(out, Distance(*loss), also)

    def _values(self, box: Box) -> Box:
        each = packing(self.form, self.dtype)
        return Box(box.top, box.bottom, box.left * each, box.right * each)

    def _covered(self, box: Box) -> Box:
        """The whole blocks that these codes lie in."""
        scales = self.scales
        values = self._values(box)
        return scales.covered(blocks(values, scales.block)) if isinstance(scales, Scales) else values
