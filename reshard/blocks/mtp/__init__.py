"""What a multi-token prediction layer has around its transformer layer."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Weight


@dataclass(frozen=True)
class Mtp(Block):
    title = "MTP layers"

    def weights(self) -> Iterator[Weight]:
        yield from (Weight(f"mtp.{norm}", (self.hidden,)) for norm in ("embed_norm", "hidden_norm", "norm"))
        yield Weight("mtp.proj", (self.hidden, 2 * self.hidden))


BLOCK = Mtp
