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
        attention_half = layer[:2]
        mlp_half = layer[2:]
        return attention_half if number in self.attention_layers else mlp_half

    @property
    def channels(self) -> dict[str, int]:
        """The convolution's channels, by section."""
        states = self.state_groups * self.state
        return {"x": self.count * self.size, "B": states, "C": states}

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
