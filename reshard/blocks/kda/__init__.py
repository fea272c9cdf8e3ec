"""Kimi delta attention, which takes latent attention's place in some layers."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Layer, Weight
from reshard.blocks.mla import Mla


@dataclass(frozen=True)
class Kda(Block):
    title = "Kimi delta attention"

    layers: tuple[int, ...] = ()
    count: int = 0  # of its heads
    size: int = 0  # of each
    taps: int = 0
    lower_bound: float = 0.0  # of the decay's logarithm

    def join(self, number: int, layer: Layer) -> Layer:
        if number not in self.layers:
            return layer
        return tuple(self if isinstance(block, Mla) else block for block in layer)

    def weights(self) -> Iterator[Weight]:
        rows = self.count * self.size
        for part in ("q", "k", "v"):
            yield Weight(f"kda.{part}", (rows, self.hidden))
            yield Weight(f"kda.{part}_conv", (rows, 1, self.taps))
        yield Weight("kda.beta", (self.count, self.hidden))
        for gate in ("decay", "gate"):
            yield Weight(f"kda.{gate}_down", (self.size, self.hidden))
            yield Weight(f"kda.{gate}_up", (rows, self.size))
        yield Weight("kda.a_log", (self.count,), keeps_precision=True)
        yield Weight("kda.dt_bias", (rows,), keeps_precision=True)
        yield Weight("kda.norm", (self.size,))
        yield Weight("kda.out", (self.hidden, rows))


BLOCK = Kda
