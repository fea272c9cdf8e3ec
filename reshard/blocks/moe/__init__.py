"""A router, its experts, and perhaps a shared expert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from reshard.blocks.base import Block, Layer, Weight, linear, table
from reshard.blocks.mlp import Mlp


@dataclass(frozen=True)
class Moe(Block):
    title = "mixture of experts"
    FIRST_LAYERS = ("hash_layers",)
    experts: int
    expert_ffn: int
    shared_ffn: int
    shared_gate: bool
    mlp_bias: bool
    router_bias: bool
    score_bias: bool
    activation: str
    vocab: int
    top_k: int
    latent: int = 0  # the routed experts' input and output width, where it is not the model's
    latent_norms: bool = False
    sum_norm: bool = False  # the weighted sum of the routed experts' outputs has a norm, in the latent space
    hash_layers: int = 0  # the first few choose their experts from a table of tokens
    hashed: bool = False  # this is one of those
    scales_input: bool = False  # the router's weights multiply what goes into an expert

    @property
    def expert(self) -> Mlp:
        return Mlp(self.latent or self.hidden, self.expert_ffn, self.mlp_bias, self.activation)

    @property
    def shared(self) -> Mlp:
        return Mlp(self.hidden, self.shared_ffn, self.mlp_bias, self.activation)

    def join(self, number: int, layer: Layer) -> Layer:
        if number >= self.hash_layers:
            return layer
        hashed = replace(self, hashed=True, score_bias=False)
        return tuple(hashed if block == self else block for block in layer)

    def weights(self) -> Iterator[Weight]:
        yield from linear("router", self.experts, self.hidden, self.router_bias, quantisable=False)
        if self.score_bias:  # bf16 cannot tell its values apart
            yield Weight("router.score_bias", (self.experts,), keeps_precision=True, buffer=True)
        if self.hashed:
            yield table("router.table", self.vocab, self.top_k)
        if self.latent:
            yield from linear("latent.down", self.latent, self.hidden, quantisable=False)
            yield from linear("latent.up", self.hidden, self.latent, quantisable=False)
        if self.latent_norms:
            yield Weight("latent.input_norm", (self.latent,))
            yield Weight("latent.output_norm", (self.latent,))
        if self.sum_norm:
            yield Weight("latent.sum_norm", (self.latent,))
        if self.shared_ffn:
            yield from self.shared.weights("shared")
        if self.shared_gate:
            yield Weight("shared.weighting", (1, self.hidden))
        for number in range(self.experts):
            yield from self.expert.weights(f"experts.{number}")


BLOCK = Moe
