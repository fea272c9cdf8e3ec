"""A model's architecture, and the logical tensors that follow from it.

Logical tensors are unfused and unpadded: q, k and v apart, gate and up apart, one matrix for each expert. Their names
belong to no format. Each is a matrix; a vector is one column.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reshard.vision import Vit, WholeTower

Shape = tuple[int, ...]
Shapes = Iterator[tuple[str, Shape]]


@dataclass(frozen=True)
class Arch:
    """Everything that decides a model's shapes and mathematics."""

    layers: int  # 0 for a vision tower alone
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int  # with latent attention, the part of a query or key head that has no position
    ffn: int
    vocab: int
    max_positions: int
    tied: bool = False
    norm_eps: float = 1e-6
    activation: str = "silu"
    mtp_layers: int = 0
    labels: int = 0  # above 0 for a classifier, whose head has a row for each
    vision: Vit | WholeTower | None = None
    image_settings: Mapping[str, Any] = field(default_factory=dict)  # what changes an image's path, and no shape

    rope_theta: float = 10000.0
    rope_fraction: float = 1.0
    rope_scaling: Mapping[str, Any] = field(default_factory=dict)  # "rope_type" and its settings; empty when plain

    causal: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    window: int = 0
    window_layers: tuple[int, ...] = ()
    attention_scale: float | None = None

    kv_rank: int = 0  # above 0 for multi-head latent attention
    q_rank: int = 0
    rope_dim: int = 0
    v_dim: int = 0

    moe_layers: tuple[int, ...] = ()
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    shared_ffn: int = 0
    shared_gate: bool = False
    router_bias: bool = False  # added to the router's logits
    score_bias: bool = False  # added to the scores, only to choose experts
    scoring: str = "softmax"
    normalise_top_k: bool = True
    groups: int = 1
    top_groups: int = 1
    routed_scale: float = 1.0
    glu_limit: float | None = None  # with the activation "clamped_glu"

    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0

    # The config's keys that reshard does not know, by their dotted names. Any of them may change the mathematics.
    unmapped: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def is_moe(self, layer: int) -> bool:
        """MTP layers are numbered after the decoder's, and repeat its last one."""
        return min(layer, self.layers - 1) in self.moe_layers


def logical_tensors(arch: Arch) -> dict[str, Shape]:
    """Every tensor of the model, in the order that it is used."""
    tensors: dict[str, Shape] = dict(arch.vision.tensors() if arch.vision else ())
    if not arch.layers:
        return tensors
    tensors["embed"] = (arch.vocab, arch.hidden)
    for layer in range(arch.layers):
        tensors.update((f"layers.{layer}.{name}", shape) for name, shape in layer_tensors(arch, layer))
    tensors["norm"] = (arch.hidden,)
    if not arch.tied:
        tensors["head"] = (arch.labels or arch.vocab, arch.hidden)
    for layer in range(arch.layers, arch.layers + arch.mtp_layers):
        tensors.update((f"layers.{layer}.{name}", shape) for name, shape in layer_tensors(arch, layer))
    return tensors


def layer_tensors(arch: Arch, layer: int) -> Shapes:
    if layer >= arch.layers:
        yield from ((f"mtp.{norm}", (arch.hidden,)) for norm in ("embed_norm", "hidden_norm", "norm"))
        yield "mtp.proj", (arch.hidden, 2 * arch.hidden)
    yield "attn_norm", (arch.hidden,)
    yield from _latent_attention(arch) if arch.kv_rank else _grouped_attention(arch)
    yield "mlp_norm", (arch.hidden,)
    yield from _moe(arch) if arch.is_moe(layer) else _gated_mlp("mlp", arch.ffn, arch)


def matrix(shape: Shape) -> tuple[int, int]:
    """The rows and columns of a logical tensor."""
    columns = 1
    for size in shape[1:]:
        columns *= size
    return shape[0] if shape else 1, columns


class Weight(NamedTuple):
    name: str
    shape: Shape
    quantisable: bool = False  # whether quantised releases quantise it
    keeps_precision: bool = False  # whether a cast must leave it alone


def weights(arch: Arch) -> dict[str, Weight]:
    """Every logical tensor, in the order that it is used."""
    found = {}
    for name, shape in logical_tensors(arch).items():
        block = name.split(".")[2:3] if name.startswith("layers.") else []
        quantisable = len(shape) == 2 and block in (["attn"], ["mlp"], ["experts"], ["shared"]) and shape[0] > 1
        found[name] = Weight(name, shape, quantisable, name.endswith("router.score_bias"))
    return found


def _linear(name: str, rows: int, columns: int, bias: bool = False) -> Shapes:
    yield name, (rows, columns)
    if bias:
        yield f"{name}.bias", (rows,)


def _grouped_attention(arch: Arch) -> Shapes:
    for name, heads in (("q", arch.heads), ("k", arch.kv_heads), ("v", arch.kv_heads)):
        yield from _linear(f"attn.{name}", heads * arch.head_dim, arch.hidden, arch.qkv_bias)
    yield from _linear("attn.out", arch.hidden, arch.heads * arch.head_dim, arch.out_bias)
    if arch.qk_norm:
        yield "attn.q_norm", (arch.head_dim,)
        yield "attn.k_norm", (arch.head_dim,)
    if arch.sinks:
        yield "attn.sinks", (arch.heads,)


def _latent_attention(arch: Arch) -> Shapes:
    queries = arch.heads * (arch.head_dim + arch.rope_dim)
    if arch.q_rank:
        yield "attn.q_down", (arch.q_rank, arch.hidden)
        yield "attn.q_down_norm", (arch.q_rank,)
        yield "attn.q_up", (queries, arch.q_rank)
    else:
        yield "attn.q", (queries, arch.hidden)
    yield "attn.kv_down", (arch.kv_rank + arch.rope_dim, arch.hidden)
    yield "attn.kv_down_norm", (arch.kv_rank,)
    yield "attn.kv_up", (arch.heads * (arch.head_dim + arch.v_dim), arch.kv_rank)
    yield "attn.out", (arch.hidden, arch.heads * arch.v_dim)


def _gated_mlp(name: str, width: int, arch: Arch) -> Shapes:
    yield from _linear(f"{name}.gate", width, arch.hidden, arch.mlp_bias)
    yield from _linear(f"{name}.up", width, arch.hidden, arch.mlp_bias)
    yield from _linear(f"{name}.down", arch.hidden, width, arch.mlp_bias)


def _moe(arch: Arch) -> Shapes:
    yield from _linear("router", arch.experts, arch.hidden, arch.router_bias)
    if arch.score_bias:
        yield "router.score_bias", (arch.experts,)
    if arch.shared_ffn:
        yield from _gated_mlp("shared", arch.shared_ffn, arch)
    if arch.shared_gate:
        yield "shared.weighting", (1, arch.hidden)
    for expert in range(arch.experts):
        yield from _gated_mlp(f"experts.{expert}", arch.expert_ffn, arch)
