"""Linear attention with a fixed decay for each head, which takes latent attention's place in some layers."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Layer, Weight, linear, norm
from reshard.blocks.mla import Mla


@dataclass(frozen=True)
class Gla(Block):
    """Every head has keys and values of its own. The decay is in no weight: it follows from the layer's depth."""

    title = "gated linear attention"

    heads: int
    layers: tuple[int, ...] = ()
    size: int = 0  # of each head
    norm_groups: int = 0  # the heads' output is normalised in this many parts

    def join(self, number: int, layer: Layer) -> Layer:
        if number not in self.layers:
            return layer
        return tuple(self if isinstance(block, Mla) else block for block in layer)

    def weights(self) -> Iterator[Weight]:
        rows = self.heads * self.size
        qkv = ("q", "k", "v")
        for part in qkv:
            yield from linear(f"gla.{part}", rows, self.hidden, fused=qkv)
        yield norm("gla.q_norm", self.size)
        yield norm("gla.k_norm", self.size)
        yield from linear("gla.gate", rows, self.hidden)
        yield Weight("gla.norm", (rows,))
        yield from linear("gla.out", self.hidden, rows)


BLOCK = Gla
