"""An MLP of twice the usual width in the last layers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight
from reshard.blocks.mlp import Mlp


@dataclass(frozen=True)
class DoubleMlp(Block):
    title = "MLPs of two widths"

    layers: int
    on: bool = False  # Megatron goes by this even where `last` is 0
    last: int = 0  # how many layers at the end have it

    def join(self, number: int, layer: Layer) -> Layer:
        if number >= self.layers - self.last:
            layer = tuple(replace(block, ffn=2 * block.ffn) if isinstance(block, Mlp) else block for block in layer)
        return *layer, self

    def weights(self) -> Iterator[Weight]:
        return iter(())


BLOCK = DoubleMlp
