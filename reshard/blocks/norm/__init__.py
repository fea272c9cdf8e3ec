"""An RMSNorm on the residual stream."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Weight


@dataclass(frozen=True)
class Norm(Block):
    title = "RMSNorm"
    name: str
    zero_centered: bool = False  # it multiplies by one plus its weight, and so do the model's other norms
    plain_final: bool = False  # but for the last

    def weights(self) -> Iterator[Weight]:
        yield Weight(self.name, (self.hidden,))


BLOCK = Norm
