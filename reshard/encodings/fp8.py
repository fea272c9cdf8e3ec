"""Block FP8: e4m3 codes, and one scale for each block. A weight is its code times its block's scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from reshard.dtypes import BITS, PLAIN_FLOATS, Values, numeric
from reshard.encodings.base import QUANTISATION, Component, Config, Encoding, settings
from reshard.errors import InputError
from reshard.model import Shape, matrix
from reshard.ops.base import Copy, Fetch, Need, Op, floats, rounded
from reshard.pieces import Box

Block = tuple[int, int]
LARGEST = 448.0
LOOKUP_ELEMENTS = 1 << 16  # indices for this many stay in the cache
MAX_BLOCK_ROWS = 128  # a band keeps blocks up to this tall whole, so that their tables are made once


@dataclass(frozen=True)
class BlockFp8(Encoding):
    block: Block = (128, 128)
    name, title = "fp8", "block FP8"
    components = (
        Component("", str, ("fp8",)),
        Component("#scales", "{}_scale_inv".format, ("fp32", *PLAIN_FLOATS, "e8m0")),
    )
    writable = True

    def decode(self, stored: Sequence[Copy], dtype: str | None) -> Op:
        return Dequantise(stored[0], stored[1], self.block, dtype or "bf16")

    def encode(self, values: Op, shape: Shape, dtype: str) -> list[Op]:
        scales = Scales(values, matrix(shape), self.block)
        return [Quantise(scales), scales]

    def shapes(self, shape: Shape) -> list[Shape]:
        return [shape, blocks(Box.whole(*matrix(shape)), self.block).shape]

    @classmethod
    def from_config(cls, config: Config) -> Self:
        if not cls.declared_by(config):
            raise InputError(f"The model holds FP8, but its config has no {QUANTISATION}. Use the original config.")
        block = settings(config).get("weight_block_size")
        if not isinstance(block, list) or len(block) != 2 or not all(type(n) is int and n > 0 for n in block):
            raise InputError(
                f"The FP8 model's weight_block_size is {block!r}. reshard reads FP8 with one scale for each block; "
                "convert the model's unquantised release instead."
            )
        return cls((block[0], block[1]))

    def to_config(self, plain_modules: list[str]) -> dict[str, Any]:
        usual = {"activation_scheme": "dynamic", "fmt": "e4m3", "modules_to_not_convert": plain_modules}
        return {QUANTISATION: usual | {"quant_method": self.name, "weight_block_size": list(self.block)}}

    def weight_of(self, key: str, shape: Shape) -> tuple[str, Shape]:
        return key, shape

    @classmethod
    def holds(cls, key: str, dtype_of: Callable[[str], str | None]) -> bool:
        return dtype_of(key) == "fp8"

    @property
    def block_rows(self) -> int:
        return self.block[0]


def _levels() -> Values:
    """The value of each code: a sign, four bits of exponent and three of mantissa."""
    exponent, mantissa = np.divmod(np.arange(127), 8)
    sizes = np.append(np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10), np.nan)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


LEVELS = _levels()


def blocks(box: Box, block: Block) -> Box:
    """The blocks that a box touches."""
    rows, columns = block
    return Box(box.top // rows, -(-box.bottom // rows), box.left // columns, -(-box.right // columns))


@dataclass(frozen=True, slots=True)
class Dequantise(Op):
    codes: Copy
    scales: Copy
    block: Block
    dtype: str
    writes_in_place = True

    def needs(self, box: Box) -> list[Need]:
        return self.codes.needs(box) + self.scales.needs(blocks(box, self.block))

    def band_rows(self, source_rows: int) -> int:
        height = self.block[0]
        return max(source_rows // height, 1) * height if height <= MAX_BLOCK_ROWS else source_rows

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return self.apply_into(box, fetch, np.empty(box.shape, BITS[self.dtype]))

    def apply_into(self, box: Box, fetch: Fetch, out: Values) -> Values:
        codes, touched = self.codes.apply(box, fetch), blocks(box, self.block)
        scales = floats(self.scales, touched, fetch)
        rows, columns = self.block
        column_blocks = np.arange(box.left, box.right) // columns - touched.left
        if self.dtype == "fp16" or rows * columns < 1024:  # fp16 may overflow only on codes that are in use
            for row, row_codes in enumerate(codes, box.top):
                values = LEVELS[row_codes] * scales[row // rows - touched.top][column_blocks]
                out[row - box.top] = rounded(values, self)
            return out
        # A block has only 256 values, and looking them up is several times faster than multiplying and rounding.
        step = max(LOOKUP_ELEMENTS // codes.shape[1], 1)
        indices = np.empty((min(step, len(codes)), codes.shape[1]), "<i8")
        indices[:] = column_blocks * 256  # np.tile is slower on wide rows
        low_bytes = indices.view(np.uint8)[:, ::8]  # the rest of each index says whose table it is in
        for number, row_scales in enumerate(scales, touched.top):
            table = self._table(row_scales)
            first, last = max(number * rows - box.top, 0), min((number + 1) * rows - box.top, len(codes))
            for top in range(first, last, step):
                count = min(step, last - top)
                low_bytes[:count] = codes[top : top + count]
                table.take(indices[:count], out=out[top : top + count], mode="wrap")
        return out

    def _table(self, scales: Values) -> Values:
        with np.errstate(over="ignore", invalid="ignore"):
            values = (scales[:, None] * LEVELS).reshape(-1)
        if self.dtype != "bf16":
            return rounded(values, self)
        # To the nearest, and a tie to even. By hand, since importing ml_dtypes costs as much as 1 GB of lookups.
        bits = values.view(np.uint32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.where(np.isnan(values), bits >> 16 & 0x8000 | 0x7FC0, nearest).astype(np.uint16)


@dataclass(frozen=True, slots=True)
class Scales(Op):
    """The scales that quantising gives a tensor: each block's largest magnitude maps to the largest code."""

    inner: Op
    shape: tuple[int, int]
    block: Block
    dtype: str = "fp32"
    reduces = True

    def needs(self, box: Box) -> list[Need]:
        return self.inner.needs(self.covered(box))

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return self.of(floats(self.inner, self.covered(box), fetch)).view(BITS["fp32"])

    def origin(self, box: Box) -> None:
        """The codes count the same elements."""

    def band_rows(self, source_rows: int) -> int:
        return source_rows // self.block[0]

    def scratch_bytes(self) -> int:
        return 12 * self.block[0] * self.shape[1]  # a whole row of blocks in fp32, a few times over

    def covered(self, box: Box) -> Box:
        (rows, columns), (height, width) = self.shape, self.block
        return Box(box.top * height, min(box.bottom * height, rows), box.left * width, min(box.right * width, columns))

    def of(self, values: Values) -> Values:
        largest = np.abs(values)
        for axis, size in enumerate(self.block):
            largest = np.maximum.reduceat(largest, np.arange(0, largest.shape[axis], size), axis)
        if not np.isfinite(largest).all():
            raise InputError(
                f"{self.inputs[0].tensor} holds NaN or infinity, which FP8 cannot scale. Use --dtype keep."
            )
        scales: Values = np.maximum(largest / np.float32(LARGEST), np.finfo(np.float32).tiny)
        return scales


@dataclass(frozen=True, slots=True)
class Quantise(Op):
    scales: Scales
    dtype: str = "fp8"
    reduces = True

    def needs(self, box: Box) -> list[Need]:
        return self.scales.needs(blocks(box, self.scales.block))

    def origin(self, box: Box) -> Need | None:
        return self.scales.inner.origin(box)

    def band_rows(self, source_rows: int) -> int:
        return max(self.scales.band_rows(source_rows), 1) * self.scales.block[0]

    def apply(self, box: Box, fetch: Fetch) -> Values:
        rows, columns = self.scales.block
        covered = self.scales.covered(blocks(box, self.scales.block))
        values = floats(self.scales.inner, covered, fetch)
        spread = self.scales.of(values).repeat(rows, 0)[: len(values)].repeat(columns, 1)[:, : values.shape[1]]
        scaled = np.divide(values, spread, out=spread)[box.within(covered)]
        codes: Values = np.clip(scaled, -LARGEST, LARGEST, out=scaled).astype(numeric("fp8")).view(np.uint8)
        return codes
