"""Grouped-query attention."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Weight, linear, norm

_OF_KEYS_AND_VALUES = ("attn.k", "attn.v", "attn.k_norm")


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
    gate_apart: bool = False  # or the gate has a matrix of its own
    gate_bias: bool = False
    head_gate: bool = False  # a gate with one row for each head, in place of output_gate
    wide_norm: bool = False  # the norms of queries and keys span all heads
    l2_norm: bool = False  # they have no weights
    value_dim: int = 0  # where values are narrower than keys
    keys_are_values: bool = False
    kv_from: int = -1  # the layer whose keys and values it uses, if not its own
    interleaved: bool = False  # RoPE turns neighbouring pairs
    no_rope: tuple[int, ...] = ()  # the layers without RoPE

    @property
    def key_dim(self) -> int:
        return self.head_dim

    @property
    def v_dim(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def gates_among_queries(self) -> bool:
        return self.output_gate and not self.gate_apart

    @property
    def query_rows(self) -> int:
        rows = self.heads * self.head_dim
        return 2 * rows if self.gates_among_queries else rows

    def weights(self) -> Iterator[Weight]:
        for weight in self._all_weights():
            if self.kv_from >= 0 and weight.name in _OF_KEYS_AND_VALUES and weight.start is None:
                weight = weight._replace(buffer=True, spare_of=f"layers.{self.kv_from}.{weight.name}")
            yield weight

    def _all_weights(self) -> Iterator[Weight]:
        qkv = ("q", "k", "v")
        yield from linear("attn.q", self.query_rows, self.hidden, self.qkv_bias, fused=qkv)
        yield from linear("attn.k", self.kv_heads * self.head_dim, self.hidden, self.qkv_bias, fused=qkv)
        for weight in linear("attn.v", self.kv_heads * self.v_dim, self.hidden, self.qkv_bias, fused=qkv):
            yield weight._replace(start="attn.k") if self.keys_are_values else weight
        if self.gate_apart:
            yield from linear("attn.gate", self.query_rows, self.hidden)
        if self.head_gate:
            yield from linear("attn.gate", self.heads, self.hidden, quantisable=False)
        if self.gate_bias:
            yield Weight("attn.gate_bias", (self.heads,))
        yield from linear("attn.out", self.hidden, self.heads * self.v_dim, self.out_bias)
        if self.qk_norm and self.wide_norm:
            yield norm("attn.q_norm", self.heads * self.head_dim)
            yield norm("attn.k_norm", self.kv_heads * self.head_dim)
        elif self.qk_norm:
            yield norm("attn.q_norm", self.head_dim)
            yield norm("attn.k_norm", self.head_dim)
        if self.sinks:
            yield Weight("attn.sinks", (self.heads,))


BLOCK = Gqa
