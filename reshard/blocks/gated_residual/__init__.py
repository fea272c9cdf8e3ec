"""Qwen3.8-Flash-Next's residual streams, whose gates stand where the layer's norms would."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight
from reshard.blocks.mtp import Mtp, gated_merge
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
            if isinstance(block, Mtp):
                block = replace(block, apart=True, streams=self.streams, gate_rank=self.rank)
            blocks.append(block)
        return tuple(blocks)

    def weights(self) -> Iterator[Weight]:
        yield from gated_merge(self.name, self.streams, self.rank, self.hidden)
        yield Weight(f"{self.name}.inject", (self.streams, self.streams * self.hidden))

    def model_weights(self) -> Iterator[Weight]:
        return gated_merge("merge", self.streams, self.rank, self.hidden)


BLOCK = GatedResidual
