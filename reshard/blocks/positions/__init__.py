"""A learned embedding of positions, which is added to that of the tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Layer, Weight


@dataclass(frozen=True)
class Positions(Block):
    title = "learned positions"

    rows: int = 0

    def join(self, number: int, layer: Layer) -> Layer:
        return *layer, self

    def weights(self) -> Iterator[Weight]:
        return iter(())

    def model_weights(self) -> Iterator[Weight]:
        yield Weight("positions", (self.rows, self.hidden))


BLOCK = Positions
