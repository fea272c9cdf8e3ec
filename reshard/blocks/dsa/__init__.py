"""DeepSeek sparse attention: latent attention over the tokens that an indexer picks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Layer, Weight, linear
from reshard.blocks.mla import Mla


@dataclass(frozen=True)
class Dsa(Mla):
    title = "DeepSeek sparse attention"
    FOLLOWERS = ("shared",)

    index_heads: int = 0
    index_dim: int = 0
    index_top_k: int = 0
    interleaved: bool = False  # the indexer's RoPE turns neighbouring pairs
    pool: int = 1  # the indexer scores groups of this many tokens
    keeps_tail: bool = True  # and always picks the group that is not full yet
    model_eps: bool = False  # the latent norms have the epsilon of the others
    shared: tuple[int, ...] = ()  # the layers that reuse an earlier one's choice
    indexed: bool = True  # this is not one of those

    def join(self, number: int, layer: Layer) -> Layer:
        if not self.q_rank or 0 in self.shared:
            raise ValueError("sparse attention needs a q_lora_rank, and an indexer in its first layer")
        attention = replace(self, indexed=number not in self.shared)
        return tuple(attention if type(block) is Mla else block for block in layer)

    def weights(self) -> Iterator[Weight]:
        yield from super().weights()
        if not self.indexed:
            return
        yield from linear("indexer.q", self.index_heads * self.index_dim, self.q_rank)
        yield from linear("indexer.k", self.index_dim, self.hidden)
        yield Weight("indexer.k_norm", (self.index_dim,))
        yield Weight("indexer.k_norm.bias", (self.index_dim,))
        yield Weight("indexer.weighting", (self.index_heads, self.hidden))
        if self.pool > 1:
            yield Weight("indexer.pool_positions", (self.pool, self.index_dim))
            yield Weight("indexer.pool_gate", (self.index_dim, self.hidden))


BLOCK = Dsa
