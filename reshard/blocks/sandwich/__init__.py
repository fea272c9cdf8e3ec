"""Norms after attention and after the MLP, before the residual is added, and the vectors that go with them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight, after
from reshard.blocks.gqa import Gqa
from reshard.blocks.mlp import Mlp
from reshard.blocks.moe import Moe


@dataclass(frozen=True)
class Sandwich(Block):
    title = "norms after attention and the MLP"

    norms: tuple[str, ...] = ()  # those of "attn" and "mlp" whose norm has weights
    eps: float = 0.0  # where it is not the other norms'
    gate_temperature: float = 0.0  # above 0 where a gate weighs each output against the residual
    name: str = ""

    def join(self, number: int, layer: Layer) -> Layer:
        layer = after(layer, Gqa, replace(self, name="attn"))
        return after(layer, (Mlp, Moe), replace(self, name="mlp"))

    def weights(self) -> Iterator[Weight]:
        if self.name in self.norms:
            yield Weight(f"{self.name}_post_norm", (self.hidden,))
        if self.gate_temperature:
            yield Weight(f"{self.name}_residual_gate", (self.hidden,))


BLOCK = Sandwich
