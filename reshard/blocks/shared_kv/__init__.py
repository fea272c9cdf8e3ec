"""Layers that attend with the keys and values of an earlier one: the last of their kind, sliding or full, to have any.

Megatron and the releases still hold their matrices for keys and values, which nothing reads.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight
from reshard.blocks.gqa import Gqa


@dataclass(frozen=True)
class SharedKv(Block):
    title = "shared keys and values"
    spans_layers = True

    layers: int
    window_layers: tuple[int, ...]
    last: int = 0  # how many layers at the end do so

    def join(self, number: int, layer: Layer) -> Layer:
        if number >= self.layers - self.last:
            lender = self._lender(number)
            layer = tuple(replace(block, kv_from=lender) if isinstance(block, Gqa) else block for block in layer)
        return *layer, self

    def _lender(self, number: int) -> int:
        slides = number in self.window_layers
        alike = [earlier for earlier in range(self.layers - self.last) if (earlier in self.window_layers) == slides]
        if not alike:
            raise ValueError(f"layer {number} shares keys and values, and no layer of its kind computes any")
        return alike[-1]

    def weights(self) -> Iterator[Weight]:
        return iter(())


BLOCK = SharedKv
