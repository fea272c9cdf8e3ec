"""Manifold-constrained hyper-connections: several residual streams, mixed around attention and around the MLP."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight
from reshard.blocks.mtp import Mtp, stream_merge
from reshard.blocks.norm import Norm

_STARTS = {"fn": 0.0, "base": 0.0, "scale": 0.01}  # Megatron's, but that it draws fn at random


@dataclass(frozen=True)
class Mhc(Block):
    title = "hyper-connections"

    streams: int = 0
    iterations: int = 0  # of Sinkhorn's normalisation
    learned_merge: bool = False  # or the streams are averaged at the end
    name: str = ""
    fresh: bool = False  # releases that average have none in their MTP layers, and Megatron needs them there

    def join(self, number: int, layer: Layer) -> Layer:
        fresh = isinstance(layer[0], Mtp) and not self.learned_merge
        joined: list[Block] = []
        for block in layer:
            if isinstance(block, Norm):
                joined.append(replace(self, name=block.name.replace("norm", "streams"), fresh=fresh))
            if isinstance(block, Mtp):
                block = replace(block, streams=self.streams, learned_merge=self.learned_merge)
            joined.append(block)
        return tuple(joined)

    def weights(self) -> Iterator[Weight]:
        mixes = self.streams * (self.streams + 2)
        shapes = {"fn": (mixes, self.streams * self.hidden), "base": (mixes,), "scale": (3,)}
        for part, shape in shapes.items():
            start = _STARTS[part] if self.fresh else None
            yield Weight(f"{self.name}.{part}", shape, keeps_precision=True, start=start)

    def model_weights(self) -> Iterator[Weight]:
        if self.learned_merge:
            yield from stream_merge("merge", self.streams, self.hidden)


BLOCK = Mhc
