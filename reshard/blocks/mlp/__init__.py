"""An MLP, usually with a gate."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Weight, linear


@dataclass(frozen=True)
class Mlp(Block):
    title = "gated MLP"
    ffn: int
    mlp_bias: bool
    activation: str

    @property
    def inputs(self) -> tuple[str, ...]:
        return ("up",) if self.activation == "squared_relu" else ("gate", "up")

    def weights(self, name: str = "mlp") -> Iterator[Weight]:
        for part in self.inputs:
            yield from linear(f"{name}.{part}", self.ffn, self.hidden, self.mlp_bias, fused=self.inputs)
        yield from linear(f"{name}.down", self.hidden, self.ffn, self.mlp_bias)


BLOCK = Mlp
