"""A gated DeltaNet, which takes attention's place in some layers."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Layer, Weight, linear, norm
from reshard.blocks.gqa import Gqa


@dataclass(frozen=True)
class DeltaNet(Block):
    """Its inputs stay fused as the releases have them, since FP8 blocks and LoRA factors span the fused matrices."""

    title = "gated DeltaNet"
    layers: tuple[int, ...] = ()
    key_heads: int = 0
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    taps: int = 0  # of the convolution
    apart: bool = False  # z, b and a have a matrix each, and no input is grouped by key head
    gate: str = "silu"  # of its output

    def __post_init__(self) -> None:
        if self.layers and not (self.key_heads and self.value_heads and self.key_dim and self.value_dim and self.taps):
            raise ValueError("a size of the gated DeltaNet is 0")
        if self.layers and self.value_heads % self.key_heads:
            raise ValueError(f"{self.value_heads} value heads do not divide among {self.key_heads} key heads")

    def weights(self) -> Iterator[Weight]:
        keys = self.key_heads * self.key_dim
        values = self.value_heads * self.value_dim
        if self.apart:
            yield from linear("deltanet.qkv", 2 * keys + values, self.hidden, fused=("qkv", "z"))
            yield from linear("deltanet.z", values, self.hidden, fused=("qkv", "z"))
            yield Weight("deltanet.b", (self.value_heads, self.hidden))
            yield Weight("deltanet.a", (self.value_heads, self.hidden))
        else:
            yield from linear("deltanet.qkvz", 2 * keys + 2 * values, self.hidden)
            yield Weight("deltanet.ba", (2 * self.value_heads, self.hidden))
        yield Weight("deltanet.conv", (2 * keys + values, 1, self.taps))  # all of q, all of k, all of v
        yield Weight("deltanet.dt_bias", (self.value_heads,))
        yield Weight("deltanet.a_log", (self.value_heads,), keeps_precision=True)
        yield norm("deltanet.norm", self.value_dim)._replace(keeps_precision=True)  # never zero-centred
        yield from linear("deltanet.out", self.hidden, values)

    def join(self, number: int, layer: Layer) -> Layer:
        if number not in self.layers:
            return layer
        return tuple(self if isinstance(block, Gqa) else block for block in layer)


BLOCK = DeltaNet
