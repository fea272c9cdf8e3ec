"""Gemma 4's layer without experts, whose output is multiplied by a number of its own."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Layer, Weight


@dataclass(frozen=True)
class ScaledDenseLayer(Block):
    title = "Gemma 4's dense layers"

    on: bool = False

    def join(self, number: int, layer: Layer) -> Layer:
        return *layer, self

    def weights(self) -> Iterator[Weight]:
        yield Weight("layer_scale", (1,), buffer=True)


BLOCK = ScaledDenseLayer
