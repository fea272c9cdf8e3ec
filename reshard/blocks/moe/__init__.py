"""A router, its experts, and perhaps a shared expert."""

from collections.abc import Iterator
from dataclasses import dataclass

from reshard.blocks.base import Block, Weight, linear
from reshard.blocks.mlp import Mlp


@dataclass(frozen=True)
class Moe(Block):
    title = "mixture of experts"
    experts: int
    expert_ffn: int
    shared_ffn: int
    shared_gate: bool
    mlp_bias: bool
    router_bias: bool
    score_bias: bool

    @property
    def expert(self) -> Mlp:
        return Mlp(self.hidden, self.expert_ffn, self.mlp_bias)

    @property
    def shared(self) -> Mlp:
        return Mlp(self.hidden, self.shared_ffn, self.mlp_bias)

    def weights(self) -> Iterator[Weight]:
        yield from linear("router", self.experts, self.hidden, self.router_bias, quantisable=False)
        if self.score_bias:  # bf16 cannot tell its values apart
            yield Weight("router.score_bias", (self.experts,), keeps_precision=True)
        if self.shared_ffn:
            yield from self.shared.weights("shared")
        if self.shared_gate:
            yield Weight("shared.weighting", (1, self.hidden))
        for number in range(self.experts):
            yield from self.expert.weights(f"experts.{number}")


BLOCK = Moe
