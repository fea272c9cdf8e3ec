"""DeepSeek-V4's attention: one KV head over a window, and over compressed earlier tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight, linear
from reshard.blocks.mla import Mla

# The two ratios of compression.
SPARSE = 4  # an indexer chooses among these tokens
HEAVY = 128


@dataclass(frozen=True)
class Csa(Block):
    title = "compressed attention"
    BY_LAYER = ("ratios",)

    heads: int
    q_rank: int
    v_dim: int
    ratios: tuple[int, ...] = ()  # of each layer; 0 where it has the window alone
    ratio: int = 0  # this one's
    span: int = 0  # of the window
    theta: float = 0.0  # RoPE's base in layers that compress
    out_groups: int = 0
    out_rank: int = 0
    index_heads: int = 0
    index_dim: int = 0
    index_top_k: int = 0

    def join(self, number: int, layer: Layer) -> Layer:
        if self.heads % self.out_groups:
            raise ValueError(f"{self.heads} attention heads do not divide among {self.out_groups} output groups")
        ratio = self.ratios[number] if number < len(self.ratios) else 0  # an MTP layer does not compress
        attention = replace(self, ratio=ratio)
        return tuple(attention if type(block) is Mla else block for block in layer)

    def weights(self) -> Iterator[Weight]:
        queries = self.heads * self.v_dim
        inner = self.out_groups * self.out_rank
        yield from linear("attn.q_down", self.q_rank, self.hidden, fused=("q_down", "kv"))
        yield Weight("attn.q_down_norm", (self.q_rank,))
        yield from linear("attn.q_up", queries, self.q_rank)
        yield from linear("attn.kv", self.v_dim, self.hidden, fused=("q_down", "kv"), ragged=True)
        yield Weight("attn.kv_norm", (self.v_dim,))
        yield from linear("attn.out_down", inner, queries // self.out_groups)
        yield from linear("attn.out", self.hidden, inner)
        yield Weight("attn.sinks", (self.heads,), keeps_precision=True)
        if self.ratio:
            yield from self._compressor("compressor", self.v_dim)
        if self.ratio == SPARSE:
            yield from linear("indexer.q", self.index_heads * self.index_dim, self.q_rank)
            yield Weight("indexer.weighting", (self.index_heads, self.hidden))
            yield from self._compressor("indexer.compressor", self.index_dim)

    def _compressor(self, name: str, size: int) -> Iterator[Weight]:
        rows = 2 * size if self.ratio == SPARSE else size  # at that ratio its groups overlap
        yield Weight(f"{name}.positions", (self.ratio, rows), keeps_precision=True)
        yield Weight(f"{name}.kv", (rows, self.hidden))
        yield Weight(f"{name}.gate", (rows, self.hidden))
        yield Weight(f"{name}.norm", (size,))


BLOCK = Csa
