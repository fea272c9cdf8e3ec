"""MXFP4: two 4-bit codes a byte, the low half first, and a power of two for each 32 along a row."""

from collections.abc import Sequence
from dataclasses import dataclass

from reshard.encodings.base import Component, Encoding
from reshard.model import Shape, Weight, matrix
from reshard.ops.base import Copy, Op
from reshard.ops.dequantise import Dequantise, Powers

GROUP = 32


@dataclass(frozen=True)
class Mxfp4(Encoding):
    name, title = "mxfp4", "MXFP4"
    components = (
        Component("#codes", "{}_blocks".format, ("uint8",), GROUP // 2),
        Component("#exponents", "{}_scales".format, ("uint8",)),
    )
    upright = True

    def decode(self, stored: Sequence[Copy], dtype: str | None) -> Op:
        return Dequantise(stored[0], Powers(stored[1], halved=True), (1, GROUP), dtype or "bf16", "twice e2m1")

    def shapes(self, shape: Shape) -> list[Shape]:
        rows, columns = matrix(shape)
        return [(rows, columns // 2), (rows, columns // GROUP)]

    def covers(self, weight: Weight) -> bool:
        return weight.quantisable and ".experts." in weight.name
