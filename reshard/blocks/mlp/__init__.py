"""A gated MLP."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Weight, linear


@dataclass(frozen=True)
class Mlp(Block):
    title = "gated MLP"
    ffn: int
    mlp_bias: bool

    def weights(self, name: str = "mlp") -> Iterator[Weight]:
        yield from linear(f"{name}.gate", self.ffn, self.hidden, self.mlp_bias)
        yield from linear(f"{name}.up", self.ffn, self.hidden, self.mlp_bias)
        yield from linear(f"{name}.down", self.hidden, self.ffn, self.mlp_bias)


BLOCK = Mlp
