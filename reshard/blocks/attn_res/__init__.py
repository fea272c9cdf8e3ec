"""Attention residuals: attention and the MLP each read a weighted mean of sums over runs of earlier layers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight
from reshard.blocks.norm import Norm


@dataclass(frozen=True)
class AttnRes(Block):
    title = "attention residuals"

    span: int = 0  # the layers in each run
    name: str = ""

    def join(self, number: int, layer: Layer) -> Layer:
        blocks: list[Block] = []
        for block in layer:
            if isinstance(block, Norm):
                blocks.append(replace(self, name=block.name.replace("norm", "res")))
            blocks.append(block)
        return tuple(blocks)

    def weights(self) -> Iterator[Weight]:
        return self._scorer(self.name)

    def model_weights(self) -> Iterator[Weight]:
        return self._scorer("final_res")

    def _scorer(self, name: str) -> Iterator[Weight]:
        """The weights that give each sum its share of the mean."""
        yield Weight(f"{name}.norm", (self.hidden,))
        yield Weight(f"{name}.score", (1, self.hidden))


BLOCK = AttnRes
