"""MiniMax-M3's lightning indexer, which picks blocks of tokens for grouped-query attention."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Layer, Weight, after
from reshard.blocks.gqa import Gqa


@dataclass(frozen=True)
class Lightning(Block):
    title = "lightning indexer"

    layers: tuple[int, ...] = ()
    index_heads: int = 0
    index_dim: int = 0
    block_size: int = 0
    top_blocks: int = 0
    local_blocks: int = 0

    def join(self, number: int, layer: Layer) -> Layer:
        return after(layer, Gqa, self) if number in self.layers else layer

    def weights(self) -> Iterator[Weight]:
        yield Weight("indexer.q_proj", (self.index_heads * self.index_dim, self.hidden))
        yield Weight("indexer.q_norm", (self.index_dim,))
        yield Weight("indexer.k_proj", (self.index_dim, self.hidden))
        yield Weight("indexer.k_norm", (self.index_dim,))


BLOCK = Lightning
