"""Codes and scales to values: each code's level times its block's scale, in fp32, rounded once."""

from dataclasses import dataclass

import numpy as np

from reshard import kernels
from reshard.dtypes import BITS, SIZE, Values
from reshard.ops.base import Copy, Fetch, InPlace, Need, Op, floats, too_large
from reshard.pieces import Box

Block = tuple[int, int]
WHOLE = 1 << 40  # the height or width of a block that spans the tensor
MAX_BLOCK_ROWS = 128  # a band keeps blocks up to this tall whole, so that numpy makes their tables once
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # and the top bit is the sign
_FP4 = np.array([*E2M1, *(-size for size in E2M1)], np.float32)
# The 16 values of each form that has two codes in a byte.
LEVELS = {
    "e2m1": _FP4,
    "twice e2m1": 2 * _FP4,
    "e2m1 with one zero": _FP4 + 0,
    "int4": np.arange(-8, 8, dtype=np.float32),
}
_HALF_POWERS = np.ldexp(np.float32(1), np.arange(-128, 128)).view(BITS["fp32"])
_POWERS = np.append(_HALF_POWERS[1:], np.float32(np.nan).view(BITS["fp32"]))


def packing(form: str, dtype: str) -> int:
    """The codes in a stored element, lowest first."""
    return 2 * SIZE[dtype] if form in LEVELS else 1


def e4m3_values(codes: Values) -> Values:
    """The codes' values in fp32. The kernel is several times as fast as a table in numpy."""
    values = np.empty(codes.shape, np.float32)
    one = np.ones((1, 1), np.float32)
    kernels.loops.decode(kernels.rows(codes), None, one, (WHOLE, WHOLE), (0, 0), values.view(BITS["fp32"]), "fp32")
    return values


def blocks(box: Box, block: Block) -> Box:
    """The blocks that a box touches."""
    rows, columns = block
    return Box(box.top // rows, -(-box.bottom // rows), box.left // columns, -(-box.right // columns))


@dataclass(frozen=True, slots=True)
class Dequantise(InPlace):
    codes: Copy
    scales: Op
    block: Block
    dtype: str
    form: str = "e4m3"  # or one of LEVELS

    @property
    def packing(self) -> int:
        return packing(self.form, self.codes.dtype)

    def needs(self, box: Box) -> list[Need]:
        codes = blocks(box, (1, self.packing)) if self.form in LEVELS else box
        return [(self.codes.ref, codes), *self.scales.needs(blocks(box, self.block))]

    def origin(self, box: Box) -> Need | None:
        """A stored element goes with the first of its codes."""
        top, bottom, left, right = box
        return self.codes.ref, Box(top, bottom, -(-left // self.packing), -(-right // self.packing))

    def band_rows(self, source_rows: int) -> int:
        height = self.block[0]
        return max(source_rows // height, 1) * height if height <= MAX_BLOCK_ROWS else source_rows

    def make(self, box: Box, fetch: Fetch, out: Values) -> None:
        packing = self.packing
        levels = LEVELS.get(self.form)
        height, width = self.block
        if early := box.left % packing:  # the box starts inside a stored element
            out[...] = self.apply(box._replace(left=box.left - early), fetch)[:, early:]
            return
        codes = kernels.rows(fetch(self.codes.ref, blocks(box, (1, packing))))
        if levels is not None:
            codes = codes.view(np.uint8)[:, : (out.shape[1] + 1) // 2]
        scales = kernels.rows(floats(self.scales, blocks(box, self.block), fetch))
        corner = box.top % height, box.left % width
        if kernels.loops.decode(codes, levels, scales, self.block, corner, out, self.dtype):
            raise too_large(self)


@dataclass(frozen=True, slots=True)
class Powers(Op):
    """E8M0: a byte b is 2 ** (b - 127), and 255 is NaN."""

    exponents: Copy
    halved: bool = False  # for libraries that take 255 for a number, which fp32 can hold only half of
    dtype: str = "fp32"

    def needs(self, box: Box) -> list[Need]:
        return self.exponents.needs(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        table = _HALF_POWERS if self.halved else _POWERS
        return table.take(self.exponents.apply(box, fetch))


@dataclass(frozen=True, slots=True)
class TwoLevel(Op):
    """NVFP4's scales: each block's e4m3, times or over that of the tensor."""

    scales: Copy
    overall: Copy
    divides: bool
    dtype: str = "fp32"

    def needs(self, box: Box) -> list[Need]:
        return self.scales.needs(box) + self.overall.needs(Box.whole(1, 1))

    def apply(self, box: Box, fetch: Fetch) -> Values:
        overall = floats(self.overall, Box.whole(1, 1), fetch)[0, 0]
        scales = e4m3_values(self.scales.apply(box, fetch))
        with np.errstate(all="ignore"):
            combined: Values = scales / overall if self.divides else scales * overall
        return combined.view(BITS["fp32"])
