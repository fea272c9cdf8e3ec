"""What the quantisations share: codes, and a scale for each block of them."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from reshard.dtypes import PLAIN_FLOATS
from reshard.encodings.base import Encoding, Fused
from reshard.model import Shape, matrix
from reshard.ops.base import Copy, Op, unwidened
from reshard.ops.dequantise import WHOLE, Block, Dequantise, Powers, blocks, packing
from reshard.ops.quantise import Largest, Overall, Quantise, Scales
from reshard.ops.rules import ScaleRule
from reshard.pieces import Box

FLOATS = ("fp32", "bf16", "fp16")


@dataclass(frozen=True)
class Scaled(Encoding):
    """Its first two components are the codes and the scales."""

    block: Block = (1, 32)
    dtypes: tuple[str, ...] = ()  # of the components, where they are not the usual ones
    writable = True
    form: ClassVar[str] = "e4m3"
    ties: ClassVar[str] = "even"

    @property
    @abstractmethod
    def rule(self) -> ScaleRule:
        """How a block's scale follows from its largest value."""

    def dtype(self, component: int) -> str:
        return self.dtypes[component] if self.dtypes else self.components[component].dtypes[0]

    def decode(self, stored: Sequence[Copy], dtype: str | None) -> Op:
        codes, scales = stored[:2]
        if scales.dtype in PLAIN_FLOATS:
            return Dequantise(codes, scales, self.block, dtype or "bf16", self.form)
        if self.form == "e2m1":
            return Dequantise(codes, Powers(scales, halved=True), self.block, dtype or "bf16", "twice e2m1")
        return Dequantise(codes, Powers(scales), self.block, dtype or "bf16")

    def encode(self, values: Op, shape: Shape, dtype: str, fused: Fused) -> list[Op]:
        exact = unwidened(values)
        rule = self.rule
        scales: Scales | Overall
        if self.block == (WHOLE, WHOLE):
            scales = Overall(Largest(((exact, shape),)), rule, rule.dtype)
        else:
            whole = None
            if rule.two_level:  # the matrices that engines fuse share the second scale
                whole = Largest(tuple((unwidened(op), size) for op, size in fused()))
            scales = Scales(exact, matrix(shape), self.block, rule, whole, rule.dtype)
        components: list[Op] = [Quantise(exact, scales, self.form, self.ties, self.dtype(0)), scales]
        if scales.whole and rule.two_level:
            components.append(Overall(scales.whole, rule, "fp32"))
        return components

    def shapes(self, shape: Shape) -> list[Shape]:
        whole = Box.whole(*matrix(shape))
        codes_per_element = packing(self.form, self.dtype(0))
        codes = shape if codes_per_element == 1 else blocks(whole, (1, codes_per_element)).shape
        return [codes, blocks(whole, self.block).shape]

    def as_stored(self, shape: Shape, headers: Sequence[tuple[str, Shape]]) -> Self:
        dtypes = tuple(dtype for dtype, _ in headers)
        usual = tuple(component.dtypes[0] for component in self.components)
        return dataclasses.replace(self, dtypes=() if dtypes == usual else dtypes)

    def fits(self, shape: Shape) -> bool:
        """Engines take groups along a row only whole."""
        height, width = self.block
        return height > 1 or width == WHOLE or shape[-1] % width == 0

    def weight_of(self, key: str, shape: Shape) -> tuple[str, Shape] | None:
        """Only a whole number of groups shows that no code is padding."""
        whole = (*shape[:-1], shape[-1] * packing(self.form, self.dtype(0)))
        ending = self.components[0].key("")
        if key.endswith(ending) and self.fits(whole):
            return key.removesuffix(ending), whole
        return None

    @property
    def block_rows(self) -> int:
        return self.block[0]

    @property
    def symmetric(self) -> bool:
        return self.block[0] == self.block[1]
