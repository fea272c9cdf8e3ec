"""A short convolution over the output of attention, and one over that of the experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight, after
from reshard.blocks.moe import Moe
from reshard.blocks.relative import Relative


@dataclass(frozen=True)
class ShortConv(Block):
    title = "convolutions after attention and the MLP"

    taps: int = 0
    name: str = ""

    def join(self, number: int, layer: Layer) -> Layer:
        layer = after(layer, Relative, replace(self, name="attn_conv"))
        return after(layer, Moe, replace(self, name="mlp_conv"))

    def weights(self) -> Iterator[Weight]:
        yield Weight(self.name, (self.hidden, 1, self.taps))


BLOCK = ShortConv
