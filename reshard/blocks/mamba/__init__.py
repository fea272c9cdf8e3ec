"""Mamba-2, in a model whose every layer has one block: this, attention, an MLP or experts."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Layer, Weight, linear
from reshard.blocks.mtp import Mtp


@dataclass(frozen=True)
class Mamba(Block):
    title = "Mamba-2"

    layers: tuple[int, ...] = ()
    attention_layers: tuple[int, ...] = ()
    count: int = 0  # of its heads
    size: int = 0  # of each
    state: int = 0
    state_groups: int = 0
    taps: int = 4

    def join(self, number: int, layer: Layer) -> Layer:
        if self.layers and self.count % self.state_groups:
            raise ValueError(f"{self.count} Mamba heads do not divide among {self.state_groups} groups")
        if number in self.layers:
            return layer[0], self
        if isinstance(layer[0], Mtp):  # which has both halves
            return layer
        return layer[:2] if number in self.attention_layers else layer[2:]

    @property
    def channels(self) -> dict[str, int]:
        """Those of the convolution."""
        return {"x": self.count * self.size} | dict.fromkeys("BC", self.state_groups * self.state)

    def weights(self) -> Iterator[Weight]:
        inner = self.count * self.size
        channels = sum(self.channels.values())
        yield from linear("mamba.in", inner + channels + self.count, self.hidden)
        yield Weight("mamba.conv", (channels, 1, self.taps))
        yield Weight("mamba.conv.bias", (channels,))
        yield Weight("mamba.dt_bias", (self.count,))
        yield Weight("mamba.a_log", (self.count,), keeps_precision=True)
        yield Weight("mamba.skip", (self.count,), keeps_precision=True)
        yield Weight("mamba.norm", (inner,))
        yield from linear("mamba.out", self.hidden, inner)


BLOCK = Mamba
