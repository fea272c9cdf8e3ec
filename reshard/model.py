"""A model's architecture, the stack of blocks that it describes, and their logical tensors.

Logical tensors are unpadded, with q, k and v apart, gate and up apart, and one matrix for each expert. Their names
belong to no format. Each is a matrix; a vector is one column.
"""

import dataclasses
import functools
import itertools
import math
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from reshard.blocks import block_default, kinds
from reshard.blocks.base import Block, Layer, norm
from reshard.blocks.base import Weight as Weight
from reshard.blocks.gqa import Gqa
from reshard.blocks.mla import Mla
from reshard.blocks.mlp import Mlp
from reshard.blocks.moe import Moe
from reshard.blocks.mtp import Mtp
from reshard.blocks.norm import Norm
from reshard.pieces import Shape as Shape
from reshard.pieces import matrix as matrix
from reshard.pieces import new
from reshard.vision import Vit, WholeTower

B = TypeVar("B", bound=Block)
STORAGE_ONLY = ("norm.minus_one",)  # fields in which two forms of one model may differ
# What only a checkpoint shows. These keep their values when its config is read again.
OUTRANK_A_CONFIG = ("mtp_layers", "rope_fraction", "keyed", *STORAGE_ONLY)


class Keyed(NamedTuple):
    """A tensor that no block knows, and that goes by its key."""

    key: str
    shape: Shape
    verbatim: bool = True  # no cast applies
    stacked: bool = False  # each of its matrices is a logical tensor, since each may have scales of its own
    states: tuple[str, ...] = ()  # the keys of its module's _extra_state

    @property
    def weights(self) -> list[Weight]:
        """Its last axis is kept as the columns, so that a row stays small."""
        if self.stacked:
            return [Weight(f"{self.key}[{n}]", self.shape[1:], verbatim=self.verbatim) for n in range(self.shape[0])]
        shape = (math.prod(self.shape[:-1]), self.shape[-1]) if len(self.shape) > 2 else self.shape
        return [Weight(self.key, shape, verbatim=self.verbatim)]


@dataclass(frozen=True)
class Arch:
    """Everything that decides a model's shapes and mathematics. A block's own settings are in `block_fields`."""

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
    activation: str = "silu"  # a config's name for a gate, or "clamped_glu", "geglu", or "squared_relu" with no gate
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
    glu_limit: float | None = None

    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0

    block_fields: Mapping[str, Any] = field(default_factory=dict)  # by dotted name, where not the block's default
    keyed: tuple[Keyed, ...] = field(default=(), compare=False)
    # The config's keys that reshard does not know, by their dotted names. Any of them may change the mathematics.
    unmapped: Mapping[str, Any] = field(default_factory=dict, compare=False)
    head_bias: bool = False  # of a classifier or a value head

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Arch":
        """Make one from its own fields, and from the blocks' by their dotted names."""
        plain = {name: value for name, value in values.items() if "." not in name}
        dotted = {name: value for name, value in values.items() if "." in name and value != block_default(name)}
        return cls(**plain, block_fields=dotted)

    def values(self) -> dict[str, Any]:
        names = (field.name for field in dataclasses.fields(self) if field.name != "block_fields")
        return {name: getattr(self, name) for name in names} | dict(self.block_fields)

    def get(self, name: str) -> Any:
        return self.block_fields.get(name, block_default(name)) if "." in name else getattr(self, name)

    def replace(self, changes: Mapping[str, Any]) -> "Arch":
        return Arch.of(self.values() | dict(changes))

    def differences(self, other: "Arch") -> list[str]:
        """The fields in which the two differ, but for those that no layer of this one uses."""
        unused = ["unmapped", "keyed"]
        if len(self.moe_layers) == self.layers:
            unused.append("ffn")
        names = [name for name in self.values() | other.values() if name not in unused]
        return [name for name in names if self.get(name) != other.get(name)]

    def is_moe(self, layer: int) -> bool:
        """MTP layers are numbered after the decoder's, and usually repeat its last one."""
        if layer >= self.layers and self.get("mtp.mlp"):
            return bool(self.get("mtp.mlp") == "sparse")
        return min(layer, self.layers - 1) in self.moe_layers

    @functools.cached_property
    def attention(self) -> Gqa | Mla:
        return self._block(Mla) if self.kv_rank else self._block(Gqa)

    @functools.cached_property
    def stack(self) -> tuple[Layer, ...]:
        """The decoder's layers, then the MTP layers. Each kind that has a field set may change them."""
        attention_norm = self._block(Norm, name="attn_norm")
        mlp_norm = self._block(Norm, name="mlp_norm")
        mtp = self._block(Mtp)
        dense = self._block(Mlp)
        sparse = self._block(Moe)
        named = {name.partition(".")[0] for name in self.block_fields}
        joining = [self._block(kind) for name, kind in kinds().items() if name in named and kind.join is not Block.join]
        if not self.layers:
            return ()
        layers = []
        for number in range(self.layers + self.mtp_layers):
            mlp = sparse if self.is_moe(number) else dense
            layer: Layer = (attention_norm, self.attention, mlp_norm, mlp)
            if number >= self.layers:
                layer = (mtp, *layer)
            for block in joining:
                layer = block.join(number, layer)
            layers.append(layer)
        return tuple(layers)

    @functools.cached_property
    def blocks(self) -> tuple[Block, ...]:
        """Each distinct block. Attention is always among them, since frameworks need its sizes for any model."""
        if not self.layers:
            return ()
        return tuple(dict.fromkeys(itertools.chain([self.attention], *self.stack)))

    @functools.cached_property
    def _weights(self) -> dict[str, Weight]:
        return _all_weights(self)

    @property
    def final_norm(self) -> bool:
        return not any(block.replaces_final_norm for block in self.blocks)

    def _block(self, kind: type[B], **given: Any) -> B:
        """Make a block. Its fields with no default are Arch's own, and the rest go by the name of its folder."""
        folder = kind.__module__.rpartition(".")[2]
        for setting in dataclasses.fields(kind):
            if setting.name in given:
                continue
            is_shared = setting.default is dataclasses.MISSING
            given[setting.name] = self.get(setting.name if is_shared else f"{folder}.{setting.name}")
        return kind(**given)


@functools.cache
def field_type(name: str) -> Any:
    folder, _, setting = name.rpartition(".")
    return typing.get_type_hints(kinds()[folder] if folder else Arch)[setting]


def weights(arch: Arch) -> Mapping[str, Weight]:
    """Every logical tensor, in the order that it is used."""
    return arch._weights


def _all_weights(arch: Arch) -> dict[str, Weight]:
    listed = []
    if arch.vision:
        buffers = getattr(arch.vision, "buffers", ())
        listed += [Weight(name, shape, buffer=name in buffers) for name, shape in arch.vision.tensors()]
    if arch.layers:
        listed.append(Weight("embed", (arch.vocab, arch.hidden)))
    for number, layer in enumerate(arch.stack):
        prefix = f"layers.{number}."
        # By position, since a large model has a hundred thousand. The name is the first field.
        listed += [new(Weight, (prefix + weight[0], *weight[1:])) for weight in _layer_weights(layer)]
        if number == arch.layers - 1:
            listed += _weights_after_the_decoder(arch, layer)
    for keyed in arch.keyed:
        listed += keyed.weights
    return {weight.name: weight for weight in listed}


def _weights_after_the_decoder(arch: Arch, last_layer: Layer) -> list[Weight]:
    listed = model_weights(arch)
    if arch.final_norm:
        listed += _with_biases([norm("norm", arch.hidden)], last_layer)
    if not arch.tied:
        listed.append(Weight("head", (arch.labels or arch.vocab, arch.hidden)))
    if arch.head_bias:
        listed.append(Weight("head.bias", (arch.labels,)))
    return listed


def module_of(name: str) -> str:
    """A tensor's name up to its last dot."""
    return name[: name.rfind(".") + 1]


def fused_with(arch: Arch, name: str) -> list[str]:
    """The matrices that serving engines join this one with, itself included."""
    known = weights(arch)
    if name not in known:
        return [name]
    joined = (module_of(name) + last for last in known[name].fused)
    return [other for other in joined if other in known and known[other].start is None] or [name]


def model_weights(arch: Arch) -> list[Weight]:
    """The tensors that blocks have once in the model, outside any layer."""
    by_block = (block.model_weights() for block in arch.blocks)
    return list(dict.fromkeys(itertools.chain.from_iterable(by_block)))


def logical_tensors(arch: Arch, megatron: bool = True) -> dict[str, Shape]:
    """The shape of each logical tensor. `megatron` includes those that only it holds."""
    return {name: weight.shape for name, weight in weights(arch).items() if megatron or weight.start is None}


def layer_tensors(arch: Arch, layer: int) -> list[tuple[str, Shape]]:
    """The names and shapes of a layer's tensors that every format holds."""
    return [(weight.name, weight.shape) for weight in _layer_weights(arch.stack[layer]) if weight.start is None]


@functools.lru_cache(16)
def _layer_weights(layer: Layer) -> list[Weight]:
    return _with_biases([weight for block in layer for weight in block.weights()], layer)


def _with_biases(listed: list[Weight], layer: Layer) -> list[Weight]:
    """These weights, and a bias for each norm among them if the layer's norms have one."""
    if not any(isinstance(block, Norm) and block.bias for block in layer):
        return listed
    return listed + [Weight(f"{weight.name}.bias", weight.shape) for weight in listed if weight.norm]
