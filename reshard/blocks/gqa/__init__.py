"""Grouped-query attention."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Weight, linear


@dataclass(frozen=True)
class Gqa(Block):
    title = "grouped-query attention"
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool
    out_bias: bool
    qk_norm: bool
    sinks: bool
    output_gate: bool = False  # in attn.q, each head's rows are then followed by those of its gate

    @property
    def key_dim(self) -> int:
        return self.head_dim

    @property
    def query_rows(self) -> int:
        return self.heads * self.head_dim * (1 + self.output_gate)

    def weights(self) -> Iterator[Weight]:
        yield from linear("attn.q", self.query_rows, self.hidden, self.qkv_bias)
        for name in ("attn.k", "attn.v"):
            yield from linear(name, self.kv_heads * self.head_dim, self.hidden, self.qkv_bias)
        yield from linear("attn.out", self.hidden, self.heads * self.head_dim, self.out_bias)
        if self.qk_norm:
            yield Weight("attn.q_norm", (self.head_dim,))
            yield Weight("attn.k_norm", (self.head_dim,))
        if self.sinks:
            yield Weight("attn.sinks", (self.heads,))


BLOCK = Gqa
