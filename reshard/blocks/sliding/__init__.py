"""Sliding and full layers that differ by more than the window: in RoPE's base, their heads, or sinks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight, after
from reshard.blocks.gqa import Gqa
from reshard.blocks.mtp import Mtp


@dataclass(frozen=True)
class Sliding(Block):
    """Arch's RoPE is that of the full layers. A size that is 0 here is Arch's."""

    title = "two kinds of attention"

    window_layers: tuple[int, ...]
    theta: float = 0.0
    sliding_fraction: float = 0.0  # of a head that their RoPE turns. With this set, Arch's scaling is not theirs
    sliding_heads: int = 0
    sliding_kv_heads: int = 0
    sliding_sinks: bool = False
    full_kv_heads: int = 0
    full_head_dim: int = 0
    full_fraction: float = 0.0  # of the frequencies, which the others' RoPE all uses
    keys_are_values: bool = False  # in the full layers
    spare_token: bool = False  # the config's window leaves out the token itself
    slides: bool = False  # this layer does

    def join(self, number: int, layer: Layer) -> Layer:
        slides = number in self.window_layers or isinstance(layer[0], Mtp)
        changed = tuple(self._changed(block, slides) if isinstance(block, Gqa) else block for block in layer)
        return after(changed, Gqa, replace(self, slides=slides))

    def _changed(self, gqa: Gqa, slides: bool) -> Gqa:
        """The attention of a sliding layer, or of a full one."""
        if slides:
            gqa = replace(gqa, heads=self.sliding_heads or gqa.heads)
            gqa = replace(gqa, kv_heads=self.sliding_kv_heads or gqa.kv_heads, sinks=self.sliding_sinks)
        else:
            heads = self.full_kv_heads or gqa.kv_heads
            size = self.full_head_dim or gqa.head_dim
            gqa = replace(gqa, kv_heads=heads, head_dim=size, keys_are_values=self.keys_are_values)
        if gqa.heads % gqa.kv_heads:
            raise ValueError(f"{gqa.heads} attention heads do not divide among {gqa.kv_heads} KV heads")
        return gqa

    def weights(self) -> Iterator[Weight]:
        return iter(())


BLOCK = Sliding
