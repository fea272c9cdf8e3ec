"""What Gemma 4 has around its experts and the dense MLP beside them, which counts as the shared expert."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Layer, Weight, after
from reshard.blocks.moe import Moe


@dataclass(frozen=True)
class ParallelMoe(Block):
    title = "Gemma 4's experts"

    experts: int
    on: bool = False

    def join(self, number: int, layer: Layer) -> Layer:
        return after(layer, Moe, self)

    def weights(self) -> Iterator[Weight]:
        for name in ("shared_norm", "shared_post_norm", "routed_post_norm", "router.input_scale"):
            yield Weight(name, (self.hidden,))
        yield Weight("router.expert_scale", (self.experts,))
        yield Weight("layer_scale", (1,), buffer=True)


BLOCK = ParallelMoe
