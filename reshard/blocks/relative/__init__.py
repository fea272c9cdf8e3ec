"""Attention with a learned logit for each distance in place of RoPE, and short convolutions over keys and values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight, norm
from reshard.blocks.gqa import Gqa
from reshard.blocks.norm import Norm


@dataclass(frozen=True)
class Relative(Block):
    """A layer that does not slide has a norm for each of its three inputs, and taps that depend on the token."""

    title = "attention with relative logits"

    heads: int
    kv_heads: int
    head_dim: int
    sliding_layers: tuple[int, ...] = ()
    window: int = 0
    size: int = 0  # of the vector from which each head makes its logits of distance
    extent: int = 0  # how many distances have a logit, where there is no window
    taps: int = 0
    key_clip: float = 0.0  # the greatest length of a query or a key
    clip: float = 0.0  # and of that vector
    heat_after: float = 0.0  # where there is no window, logits grow beyond this position
    heat: float = 0.0
    slides: bool = False  # this layer does

    def join(self, number: int, layer: Layer) -> Layer:
        slides = number in self.sliding_layers
        blocks: list[Block] = []
        for block in layer:
            if isinstance(block, Gqa):
                block = replace(self, slides=slides)
            elif isinstance(block, Norm) and block.name == "attn_norm" and not slides:
                block = replace(block, name="q_input_norm")
            blocks.append(block)
        return tuple(blocks)

    def weights(self) -> Iterator[Weight]:
        rows = self.heads * self.head_dim
        yield Weight("attn.q", (rows, self.hidden))
        yield Weight("attn.q_scale", (self.heads, self.head_dim))
        for part in ("k", "v"):
            yield from self._convolved(part)
        yield Weight("attn.distance", (self.heads * self.size, self.hidden))
        yield Weight("attn.distance_scale", (self.heads, self.size))
        yield Weight("attn.distance_table", (self.size, self.window if self.slides else self.extent))
        yield Weight("attn.sink", (self.heads, self.hidden))
        yield Weight("attn.gate", (rows, self.hidden))
        yield Weight("attn.out", (self.hidden, rows))

    def _convolved(self, part: str) -> Iterator[Weight]:
        """The weights that make the keys, or the values."""
        rows = self.kv_heads * self.head_dim
        yield Weight(f"attn.{part}", (rows, self.hidden))
        if self.slides:
            yield Weight(f"attn.{part}_conv", (rows, 1, self.taps))
            return
        yield norm(f"{part}_input_norm", self.hidden)
        yield Weight(f"attn.{part}_fixed_taps", (self.taps, rows))
        yield Weight(f"attn.{part}_token_taps", (self.kv_heads * self.taps, self.hidden))


BLOCK = Relative
