"""Per-layer embeddings: a small vector for each token and each layer, which that layer gates and adds to its output."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Layer, Weight


@dataclass(frozen=True)
class LayerInputs(Block):
    title = "per-layer embeddings"
    spans_layers = True

    layers: int
    width: int = 0  # for one layer
    tokens: int = 0

    def join(self, number: int, layer: Layer) -> Layer:
        return *layer, self

    def weights(self) -> Iterator[Weight]:
        yield Weight("layer_input.gate", (self.width, self.hidden))
        yield Weight("layer_input.out", (self.hidden, self.width))
        yield Weight("layer_input.norm", (self.hidden,))

    def model_weights(self) -> Iterator[Weight]:
        """The vectors come from a table, and from the token's usual embedding."""
        yield Weight("layer_inputs.table", (self.tokens, self.layers * self.width))
        yield Weight("layer_inputs.proj", (self.layers * self.width, self.hidden))
        yield Weight("layer_inputs.norm", (self.width,))


BLOCK = LayerInputs
