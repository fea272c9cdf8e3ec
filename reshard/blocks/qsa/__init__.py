"""Qwen's sparse attention: an indexer beside grouped-query attention, which picks blocks of tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Layer, Weight, after
from reshard.blocks.gqa import Gqa


@dataclass(frozen=True)
class Qsa(Block):
    title = "Qwen's indexer"

    index_heads: int = 0
    index_dim: int = 0
    budget: int = 0  # in tokens
    ratio: int = 0  # tokens in a block

    def join(self, number: int, layer: Layer) -> Layer:
        return after(layer, Gqa, self)

    def weights(self) -> Iterator[Weight]:
        yield Weight("indexer.qk", ((self.index_heads + 1) * self.index_dim, self.hidden))
        yield Weight("indexer.q_norm", (self.index_dim,))
        yield Weight("indexer.k_norm", (self.index_dim,))


BLOCK = Qsa
