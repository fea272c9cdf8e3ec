"""Attention and the MLP each read a mean of the normalised embedding and of sums over runs of earlier layers.

A query of its own weighs each mean. Unlike in `attn_res`, one is the whole of a scorer, and the first layer has none.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight, after, norm
from reshard.blocks.moe import Moe
from reshard.blocks.relative import Relative


@dataclass(frozen=True)
class ResidualQueries(Block):
    title = "queries over earlier layers"

    layers: int
    span: int = 0  # the layers in each run
    name: str = ""  # of the query
    inputs: int = 1  # how many means it makes

    def join(self, number: int, layer: Layer) -> Layer:
        """The last layer also has the query of the model's output."""
        if number == self.layers - 1:
            layer = after(layer, Moe, replace(self, name="output_query"))
        layer = after(layer, Moe, replace(self, name="mlp_query"))
        if number == 0:
            return layer
        slides = any(isinstance(block, Relative) and block.slides for block in layer)
        return after(layer, Relative, replace(self, name="attn_query", inputs=1 if slides else 3))

    def weights(self) -> Iterator[Weight]:
        shape = (self.hidden,) if self.inputs == 1 else (self.inputs, self.hidden)
        yield Weight(self.name, shape, keeps_precision=True)

    def model_weights(self) -> Iterator[Weight]:
        yield norm("embed_norm", self.hidden)


BLOCK = ResidualQueries
