"""Multi-head latent attention."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Weight, linear, norm


@dataclass(frozen=True)
class Mla(Block):
    title = "latent attention"
    heads: int
    head_dim: int
    rope_dim: int
    v_dim: int
    q_rank: int
    kv_rank: int
    out_bias: bool
    bare: bool = False  # the latents have no norms
    query_norm: bool = False  # a query without a latent has one of its input

    @property
    def key_dim(self) -> int:
        return self.head_dim + self.rope_dim

    def weights(self) -> Iterator[Weight]:
        joined = ("q_down", "kv_down") if self.q_rank else ()
        if self.q_rank:
            yield from linear("attn.q_down", self.q_rank, self.hidden, fused=joined)
            if not self.bare:
                yield norm("attn.q_down_norm", self.q_rank)
            yield from linear("attn.q_up", self.heads * self.key_dim, self.q_rank)
        else:
            if self.query_norm:
                yield norm("attn.q_norm", self.hidden)
            yield from linear("attn.q", self.heads * self.key_dim, self.hidden)
        yield from linear("attn.kv_down", self.kv_rank + self.rope_dim, self.hidden, fused=joined, ragged=True)
        if not self.bare:
            yield norm("attn.kv_down_norm", self.kv_rank)
        yield from linear("attn.kv_up", self.heads * (self.head_dim + self.v_dim), self.kv_rank)
        yield from linear("attn.out", self.hidden, self.heads * self.v_dim, self.out_bias)


BLOCK = Mla
