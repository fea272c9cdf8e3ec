"""Qwen3.8-Flash-Next's residual streams, whose gates stand where the layer's norms would."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight
from reshard.blocks.norm import Norm


@dataclass(frozen=True)
class GatedResidual(Block):
    title = "gated residual streams"
    replaces_final_norm = True

    streams: int = 0
    rank: int = 0
    name: str = ""

    def join(self, number: int, layer: Layer) -> Layer:
        blocks = []
        for block in layer:
            if isinstance(block, Norm):
                block = replace(self, name=block.name.replace("norm", "streams"))
            blocks.append(block)
        return tuple(blocks)

    def weights(self) -> Iterator[Weight]:
        yield from self._reader(self.name)
        yield Weight(f"{self.name}.inject", (self.streams, self.streams * self.hidden))

    def model_weights(self) -> Iterator[Weight]:
        return self._reader("merge")

    def _reader(self, name: str) -> Iterator[Weight]:
        """The weights that make one vector of the streams."""
        wide = self.streams * self.hidden
        yield Weight(f"{name}.norm", (wide,))
        yield Weight(f"{name}.down", (self.rank, wide))
        yield Weight(f"{name}.up", (wide, self.rank))


BLOCK = GatedResidual
