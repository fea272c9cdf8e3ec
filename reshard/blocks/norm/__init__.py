"""A norm on the residual stream. Its settings hold for the model's other norms too."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Weight, norm


@dataclass(frozen=True)
class Norm(Block):
    title = "RMSNorm"
    name: str
    zero_centered: bool = False  # it multiplies by one plus its weight
    plain_final: bool = False  # but for the last
    minus_one: bool = False  # it is plain, and Megatron holds it zero-centred
    bias: bool = False  # a LayerNorm, and not an RMSNorm

    def weights(self) -> Iterator[Weight]:
        yield norm(self.name, self.hidden)


BLOCK = Norm
