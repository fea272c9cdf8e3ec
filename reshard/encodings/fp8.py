"""Block FP8: e4m3 codes, and one scale for each block. A weight is its code times its block's scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from reshard import kernels
from reshard.dtypes import BITS, PLAIN_FLOATS, Values
from reshard.encodings.base import QUANTISATION, Component, Config, Encoding, settings
from reshard.errors import InputError
from reshard.model import Shape, matrix
from reshard.ops.base import Cast, Copy, Fetch, Need, Op
from reshard.ops.dequantise import Block, Dequantise, Powers, blocks
from reshard.pieces import Box

LARGEST = 448.0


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
        codes, scales = stored
        return Dequantise(codes, Powers(scales) if scales.dtype == "e8m0" else scales, self.block, dtype or "bf16")

    def encode(self, values: Op, shape: Shape, dtype: str) -> list[Op]:
        exact = values.inner if isinstance(values, Cast) and values.inner.dtype in kernels.TYPES else values
        scales = Scales(exact, matrix(shape), self.block)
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
        return self.of(kernels.rows(self.inner.apply(self.covered(box), fetch))).view(BITS["fp32"])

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
        largest = np.empty(blocks(Box.whole(*values.shape), self.block).shape, np.float32)
        kernels.loops.largest(values, self.inner.dtype, self.block, largest)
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
        inner, block = self.scales.inner, self.scales.block
        covered = self.scales.covered(blocks(box, block))
        values, codes = kernels.rows(inner.apply(covered, fetch)), np.empty(covered.shape, np.uint8)
        kernels.loops.encode(values, inner.dtype, self.scales.of(values), block, None, False, codes)
        return codes[box.within(covered)]
