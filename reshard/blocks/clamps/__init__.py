"""Limits on an MLP's gate, after its SiLU, and on its other half. Each layer has its own."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Layer, Weight


@dataclass(frozen=True)
class LayerClamps(Block):
    """Each field has a limit for each layer of the decoder, and 0 for none."""

    title = "limits on activations"
    BY_LAYER = ("routed", "shared")

    routed: tuple[float, ...] = ()
    shared: tuple[float, ...] = ()  # of the shared expert, or of a dense MLP

    def join(self, number: int, layer: Layer) -> Layer:
        return *layer, self

    def weights(self) -> Iterator[Weight]:
        return iter(())


BLOCK = LayerClamps
