"""Latent attention that has no positions, and a gate on its output."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Layer, Weight
from reshard.blocks.mla import Mla


@dataclass(frozen=True)
class GatedMla(Mla):
    """The columns that `rope_dim` counts are shared by all heads' keys, as ever, but nothing rotates them."""

    title = "gated latent attention"

    used: bool = False

    def join(self, number: int, layer: Layer) -> Layer:
        return tuple(self if type(block) is Mla else block for block in layer)

    def weights(self) -> Iterator[Weight]:
        """None is quantised: vLLM joins the gate to kv_down, which ends inside a block of scales."""
        for weight in super().weights():
            yield weight._replace(quantisable=False)
        yield Weight("attn.gate", (self.heads * self.v_dim, self.hidden))


BLOCK = GatedMla
