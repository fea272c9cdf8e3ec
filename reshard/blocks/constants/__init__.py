"""Constants of a model's mathematics that are in no weight, and that megatron-core has no setting for."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Layer, Weight


@dataclass(frozen=True)
class Constants(Block):
    """Each is off at 0."""

    title = "constants"

    logit_cap: float = 0.0
    logit_scale: float = 0.0
    value_scale: float = 0.0
    chunk: int = 0  # in layers with RoPE, a token sees only its own chunk of this many
    heat_after: int = 0  # in the others, queries grow beyond this position
    heat: float = 0.0
    gate_cap: float = 0.0  # these two softly bound the halves of a gated MLP
    up_cap: float = 0.0
    scored_tokens: int = 0  # the head's later rows give no logit

    def join(self, number: int, layer: Layer) -> Layer:
        return *layer, self

    def weights(self) -> Iterator[Weight]:
        return iter(())


BLOCK = Constants
