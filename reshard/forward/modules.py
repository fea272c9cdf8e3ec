"""The check's own row for each kind of block, written from the frameworks and not from the converter's tables.

A module or a parameter that has no row is refused by name.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from reshard.errors import InputError
from reshard.forward.arguments import KDA_GATES, PATTERN, Args, is_gated

Framework = Literal["transformers", "megatron"]
# The probes of a layer's attention beyond the prompt.
FAR = "attention_far"
REACH = "attention_reach"


class Sharding(NamedTuple):
    """How tensor parallelism cuts a parameter."""

    axis: int | None
    sections: Callable[[Args], Sequence[int]] = lambda args: [1]  # their relative sizes; a rank has its part of each
    duplicated_rows: Callable[[Args], int] | None = None  # where Transformer Engine keeps it whole, and local cuts it


COLUMN_PARALLEL = Sharding(0)
ROW_PARALLEL = Sharding(1)
REPLICATED = Sharding(None)


class InnerPaths(NamedTuple):
    """Where each framework keeps a part of a module."""

    transformers: str
    megatron: str = ""  # none, in a kind that megatron-core lacks


@dataclass(frozen=True)
class Kind:
    """One kind of block: where each framework keeps it, how TP cuts it, and what it needs in order to run."""

    title: str
    module: str = ""  # the result's name for its output. With none, it is compared through what follows it
    parts: tuple[str, ...] = ()  # what else is compared on the way to that output
    transformers: tuple[str, ...] = ()  # the attributes of a layer that may hold it
    megatron: tuple[str, ...] = ()
    megatron_class: str = "Module"
    transformers_class: str = ""  # a pattern in its name, where kinds share an attribute
    beside: str = ""  # or the result's name for another module of the same layer
    inner: Mapping[str, InnerPaths] = field(default_factory=dict)  # submodules that are compared by themselves
    windowed: bool = False  # attention whose core a sliding window or a chunk can limit
    parameters: Mapping[str, Sharding] = field(default_factory=dict)  # Megatron's, below the module
    fused_norms: Mapping[str, str] = field(default_factory=dict)  # by the local spec's name, Transformer Engine's
    shifts: Mapping[str, int] = field(default_factory=dict)  # what the other framework adds before it stores a weight
    # The rest is for a kind that megatron-core's standard layer spec cannot run everywhere.
    used: Callable[[Args], Any] = lambda args: False
    since: tuple[int, int] = (0, 16)  # the first release of megatron-core that runs it
    config: Args = field(default_factory=dict)  # fields of TransformerConfig
    undeclared: tuple[str, ...] = ()  # arguments that its module reads from that config, though they are no fields
    masked: bool = False  # it needs a mask under Transformer Engine too
    stand_ins: str = ""  # a file of mcore/stand_ins
    gpu_packages: tuple[str, ...] = ()  # hidden from both frameworks, which then compute in torch


def _column_parallel(name: str, sharding: Sharding = COLUMN_PARALLEL) -> dict[str, Sharding]:
    return {f"{name}.weight": sharding, f"{name}.bias": sharding, f"{name}.layer_norm_weight": REPLICATED}


def _row_parallel(name: str) -> dict[str, Sharding]:
    return {f"{name}.weight": ROW_PARALLEL, f"{name}.bias": REPLICATED}


def _replicated(*names: str, below: str = "") -> dict[str, Sharding]:
    return {below + name: REPLICATED for name in names}


def _mlp(prefix: str = "") -> dict[str, Sharding]:
    gate_and_up = Sharding(0, lambda args: [1, 1] if is_gated(args) else [1])
    return _column_parallel(f"{prefix}linear_fc1", gate_and_up) | _row_parallel(f"{prefix}linear_fc2")


def _norm(module: str, transformers: str, megatron: str = "", beside: str = "") -> Kind:
    return Kind(
        "a norm",
        module,
        transformers=(transformers,),
        megatron=(megatron,) if megatron else (),
        beside=beside,
        parameters=_replicated("weight"),
    )


def _streams(module: str, transformers: str, beside: str = "") -> Kind:
    return Kind(
        "hyper-connections",
        module,
        transformers=(transformers,),
        megatron=("hyper_connection",),
        beside=beside,
        parameters=_replicated("mapping_proj.weight", "bias", "alpha_pre", "alpha_post", "alpha_res"),
        used=lambda args: args.get("enable_mhc_connections"),
        since=(0, 21),
    )


def _gated_streams(module: str, transformers: str, gates: str) -> Kind:
    """Qwen4's hyper-connections hold the norm, and their gates for writing back are compared as `gates`."""
    inner = {gates: InnerPaths("block_inject_weight")}
    return Kind("gated hyper-connections", module, transformers=(transformers,), inner=inner)


def _indexed(title: str, transformers_class: str, norm: str) -> Kind:
    """Attention that only transformers has, whose indexer norms its queries and its keys."""
    inner = {"indexer_query": InnerPaths(f"indexer.q_{norm}"), "indexer_key": InnerPaths(f"indexer.k_{norm}")}
    return Kind(title, "attention", transformers=("self_attn",), transformers_class=transformers_class, inner=inner)


def _has(letters: str, variant: str = "") -> Callable[[Args], bool]:
    """A test for whether a hybrid model's pattern has one of these letters, or a model this variant of attention."""

    def is_used(args: Args) -> bool:
        if variant and args.get("experimental_attention_variant") == variant:
            return True
        return not set(letters).isdisjoint(args.get(PATTERN) or "")

    return is_used


def _query_rank(args: Args) -> int:
    return int(args["q_lora_rank"])


def _key_value_rank(args: Args) -> int:
    """The latent of keys and values, with the part of a key that has a position."""
    return int(args["kv_lora_rank"] + args["qk_pos_emb_head_dim"])


def _mamba_sections(args: Args) -> list[int]:
    """z, x, B, C and dt."""
    heads = args.get("mamba_num_heads") or 2 * args["hidden_size"] // args["mamba_head_dim"]
    inner = heads * args["mamba_head_dim"]
    states = args["mamba_num_groups"] * args["mamba_state_dim"]
    return [inner, inner, states, states, heads]


def _deltanet_sections(args: Args) -> list[int]:
    """Query, key, value, z, beta and alpha."""
    heads = args["linear_num_value_heads"]
    keys = args["linear_num_key_heads"] * args["linear_key_head_dim"]
    values = heads * args["linear_value_head_dim"]
    return [keys, keys, values, values, heads, heads]


_LATENT = (
    _column_parallel("linear_q_proj")
    | _column_parallel("linear_q_down_proj", Sharding(0, duplicated_rows=_query_rank))
    | _column_parallel("linear_q_up_proj")
    | _column_parallel("linear_kv_down_proj", Sharding(0, duplicated_rows=_key_value_rank))
    | _column_parallel("linear_kv_up_proj")
    | _row_parallel("linear_proj")
    | _replicated("q_layernorm.weight", "kv_layernorm.weight")
)
MLPS = ("mlp", "block_sparse_moe", "feed_forward", "mixer")  # transformers' attributes
_INDEXER = "core_attention.indexer."
_COMPRESSOR = ("ape", "linear_wkv.weight", "linear_wgate.weight", "norm.weight")
_THREE = Sharding(0, lambda args: [1, 1, 1])
_MAMBA_CONV = Sharding(0, lambda args: _mamba_sections(args)[1:4])

# In the order that a token meets them, so that the first to differ is the cause.
KINDS = (
    Kind("an MTP layer's input", "mtp_projection"),
    Kind("a table of n-grams", "ngram_embedding", transformers=("ple",)),
    _streams("attention_streams", "attn_hc"),
    _gated_streams("attention_norm", "attn_hyper_connection", "attention_streams"),
    _norm("attention_norm", "input_layernorm", "input_layernorm"),
    _norm("attention_norm", "norm", "norm"),
    Kind(
        "DeepSeek sparse attention",
        "attention",
        transformers=("self_attn",),
        transformers_class="(Dsa|V32|5NextText)Attention",
        megatron=("self_attention",),
        megatron_class="AbsorbedMLASelfAttention",
        # A short prompt has every token chosen, so what the indexer computes is compared by itself.
        inner={
            "indexer_query": InnerPaths("indexer.wq_b", f"{_INDEXER}linear_wq_b"),
            "indexer_key": InnerPaths("indexer.k_norm", f"{_INDEXER}k_norm"),
            "indexer_weights": InnerPaths("indexer.weights_proj", f"{_INDEXER}linear_weights_proj"),
        },
        parameters=_LATENT
        | _replicated("linear_wq_b.weight", "linear_wk.weight", "linear_weights_proj.weight", below=_INDEXER)
        | _replicated("k_norm.weight", "k_norm.bias", below=_INDEXER)
        | _replicated("index_kpool_compress_ape", "index_kpool_compress_gate", below=_INDEXER),
        used=_has("D", "dsa"),
        since=(0, 21),
        # Each only changes what the indexer rounds.
        config={
            "dsa_indexer_rotate_activation": False,
            "dsa_indexer_k_norm_fp32": False,
            "dsa_indexer_weights_proj_output_dtype": "fp32",
        },
        masked=True,  # layers pass their choice of tokens to each other on it
        stand_ins="dsa",
    ),
    Kind(
        "compressed attention",
        "attention",
        transformers=("self_attn",),
        transformers_class="V4Attention",
        megatron=("self_attention",),
        megatron_class="DSv4HybridSelfAttention",
        inner={
            "compressor_values": InnerPaths("compressor.kv_proj", "core_attention.compressor.linear_wkv"),
            "compressor_gates": InnerPaths("compressor.gate_proj", "core_attention.compressor.linear_wgate"),
            "indexer_query": InnerPaths("compressor.indexer.q_b_proj", f"{_INDEXER}linear_wq_b"),
            "indexer_key": InnerPaths("compressor.indexer.kv_norm", f"{_INDEXER}compressor.norm"),
            "indexer_weights": InnerPaths("compressor.indexer.scorer.weights_proj", f"{_INDEXER}linear_weights_proj"),
        },
        parameters=_replicated("linear_q_down_proj.weight", "linear_q_up_proj.weight", "linear_kv_proj.weight")
        | _replicated("q_layernorm.weight", "kv_layernorm.weight", "linear_o_group_proj", "linear_proj.weight")
        | _replicated("core_attention.attn_sink")
        | _replicated(*_COMPRESSOR, below="core_attention.compressor.")
        | _replicated(*_COMPRESSOR, below=f"{_INDEXER}compressor.")
        | _replicated("linear_wq_b.weight", "linear_weights_proj.weight", below=_INDEXER),
        used=_has("WCH", "dsv4_hybrid"),
        since=(0, 21),
        config={"transformer_impl": "transformer_engine"},  # it only asserts that
        stand_ins="csa",
    ),
    _indexed("MiniMax sparse attention", "MiniMaxM3VLAttention", "norm"),
    _indexed("Qwen sparse attention", "Qwen4(Exp|Moe)TextAttention", "layernorm"),
    Kind(
        "Kimi delta attention",
        "linear_attention",
        transformers=("self_attn",),
        transformers_class="LinearAttention",
        megatron=("self_attention",),
        megatron_class="KimiDeltaAttention",
        parameters={"in_proj.weight": _THREE, "conv1d.weight": _THREE}
        | dict.fromkeys(("A_log", "dt_bias", "beta_proj.weight", "f_b_proj.weight", "g_b_proj.weight"), COLUMN_PARALLEL)
        | _replicated("f_a_proj.weight", "g_a_proj.weight", "out_norm.weight")
        | _row_parallel("out_proj"),
        used=_has("K"),
        since=(0, 21),
        undeclared=KDA_GATES,
        stand_ins="kda",
        gpu_packages=("fla", "causal_conv1d"),
    ),
    Kind(
        "Mamba-2",
        "mamba",
        transformers=("mixer",),
        transformers_class="Mamba2Mixer",
        megatron=("mixer",),
        megatron_class="MambaMixer",
        parameters=_column_parallel("in_proj", Sharding(0, _mamba_sections))
        | {"conv1d_weight": _MAMBA_CONV, "conv1d_bias": _MAMBA_CONV}
        | dict.fromkeys(("A_log", "D", "dt_bias", "norm.weight"), COLUMN_PARALLEL)
        | _row_parallel("out_proj"),
        used=_has("M"),
        since=(0, 21),
        stand_ins="mamba",
        gpu_packages=("mamba_ssm", "causal_conv1d"),
    ),
    Kind("a hybrid model", used=lambda args: args.get(PATTERN), since=(0, 21)),
    Kind(
        "grouped-query attention",
        "attention",
        transformers=("self_attn", "mixer"),
        transformers_class="Attention",
        megatron=("self_attention",),
        megatron_class="SelfAttention",
        windowed=True,
        parameters=_column_parallel("linear_qkv")
        | _row_parallel("linear_proj")
        | _replicated("q_layernorm.weight", "k_layernorm.weight")
        | {"core_attention.softmax_offset": COLUMN_PARALLEL},
        fused_norms={"input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight"},
    ),
    Kind(
        "latent attention",
        "attention",
        transformers=("self_attn",),
        megatron=("self_attention",),
        megatron_class="MLASelfAttention",
        windowed=True,
        parameters=_LATENT,
        fused_norms={
            "self_attention.q_layernorm.weight": "self_attention.linear_q_up_proj.layer_norm_weight",
            "self_attention.kv_layernorm.weight": "self_attention.linear_kv_up_proj.layer_norm_weight",
        },
        used=lambda args: args.get("multi_latent_attention"),
        stand_ins="mla",
    ),
    Kind("attention at the edge of a window", REACH),
    Kind("attention at far positions", FAR),
    Kind("gated attention", used=lambda args: args.get("attention_output_gate")),
    Kind(
        "gated attention on more TP ranks than it has KV heads",  # 0.16 cuts the queries for that, and not their gates
        used=lambda args: (
            args.get("attention_output_gate")
            and args.get("group_query_attention")
            and args["tensor_model_parallel_size"] > args["num_query_groups"]
        ),
        since=(0, 17),
    ),
    Kind(
        "a gated DeltaNet",
        "linear_attention",
        transformers=("linear_attn",),
        megatron=("self_attention",),
        megatron_class="GatedDeltaNet",
        parameters=_column_parallel("in_proj", Sharding(0, _deltanet_sections))
        | {"conv1d.weight": Sharding(0, lambda args: _deltanet_sections(args)[:3])}
        | {"A_log": COLUMN_PARALLEL, "dt_bias": COLUMN_PARALLEL, "out_norm.weight": REPLICATED}
        | _row_parallel("out_proj"),
        shifts={"linear_attn.norm.weight": -1, "self_attention.out_norm.weight": 1},
        used=_has("G", "gated_delta_net"),
        config={"deterministic_mode": True, "gdn_kernel_backend": "torch"},
        stand_ins="deltanet",
        gpu_packages=("fla", "causal_conv1d"),
    ),
    # After the kinds whose stand-ins add norms.
    Kind("zero-centred norms", used=lambda args: args.get("layernorm_zero_centered_gamma"), stand_ins="norm"),
    # Gemma and Beam norm each branch's output too, which megatron-core has no module for.
    _norm("attention_output_norm", "post_attention_layernorm", beside="mlp_output_norm"),
    Kind("a gated residual add", "attention_residual", transformers=("post_attention_residual_gate",)),
    _streams("mlp_streams", "ffn_hc", beside="mlp"),
    _gated_streams("mlp_norm", "mlp_hyper_connection", "mlp_streams"),
    _norm("mlp_norm", "post_attention_layernorm", "pre_mlp_layernorm"),
    _norm("mlp_norm", "pre_feedforward_layernorm"),
    _norm("mlp_norm", "norm", "pre_mlp_layernorm", beside="mlp"),
    # Gemma 4 has its router and experts in the layer itself, beside a dense MLP, and norms around each.
    _norm("experts_norm", "pre_feedforward_layernorm_2"),
    Kind("experts beside a dense MLP", transformers=("router", "experts")),
    Kind(
        "a mixture of experts",
        "mlp",
        ("router", "token_routing", "routing", "expert", "shared_expert"),
        transformers=MLPS,
        transformers_class="(?i)mlp|moe",
        megatron=("mlp",),
        megatron_class="MoELayer",
        parameters=_mlp("experts.")
        | _mlp("shared_experts.")
        | _replicated("router.weight", "router.bias", "router.expert_bias", "shared_experts.gate_weight")
        | _replicated("router.tid2eid", "fc1_latent_proj.weight", "fc2_latent_proj.weight"),
    ),
    Kind(
        "a dense MLP",
        "mlp",
        transformers=("mlp",),
        megatron=("mlp",),
        megatron_class="MLP",
        parameters=_mlp(),
        fused_norms={"pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight"},
    ),
    _norm("dense_output_norm", "post_feedforward_layernorm_1"),
    _norm("experts_output_norm", "post_feedforward_layernorm_2"),
    _norm("mlp_output_norm", "post_feedforward_layernorm"),
    Kind("a gated residual add", transformers=("post_feedforward_residual_gate",)),
    Kind("a layer", "residual"),
    Kind("an MTP layer's output", "mtp_norm"),
)


def _modules_of_a_layer() -> list[str]:
    """The result's names in the order of KINDS, each module after the parts that any of its kinds has."""
    parts: dict[str, list[str]] = {}
    for kind in KINDS:
        if kind.module:
            parts.setdefault(kind.module, []).extend([*kind.inner, *kind.parts])
    names = []
    for module, its_parts in parts.items():
        names += [*its_parts, module]
    return list(dict.fromkeys(names))


def _fused_norms() -> dict[str, str]:
    """By the local spec's name for a norm's weight or bias, Transformer Engine's."""
    names = {}
    for kind in KINDS:
        for local, fused in kind.fused_norms.items():
            names[local] = fused
            names[local.removesuffix("weight") + "bias"] = fused.removesuffix("weight") + "bias"
    return names


MODULES = (
    "patch_embedding",
    "embedding",
    *_modules_of_a_layer(),
    "deepstack",
    "projector",
    "final_norm",
    "output",
    "score",
)
PARTS = {FAR, REACH, *(part for kind in KINDS for part in kind.parts)}
IN_FP32 = ("expert_bias", "score_correction_bias", "tid2eid")  # whatever the precision of the rest
FUSED_NORMS = _fused_norms()
FUSABLE = {kind.module for kind in KINDS if any(f"{name}.weight" in FUSED_NORMS for name in kind.megatron)}

# Megatron's parameters outside the decoder's layers. The first pattern that fits counts.
TABLE = "embedding.word_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
HEAD = "output_layer.weight"
POSITIONS = "embedding.position_embeddings.weight"
_OUTER = {
    TABLE: COLUMN_PARALLEL,
    **_replicated(POSITIONS, FINAL_NORM, "decoder.final_norm.weight", "*.hc_head_*"),
    "mtp.layers.*.[eh]*_proj.weight": COLUMN_PARALLEL,
    "mtp.layers.*norm.weight": REPLICATED,
    HEAD: COLUMN_PARALLEL,
}
_TOWERS = (
    _column_parallel("*.linear_qkv")
    | _column_parallel("*.linear_fc1")
    | {"*.[qk]_layernorm.weight": COLUMN_PARALLEL}
    | _row_parallel("*.linear_proj")
    | _row_parallel("*.linear_fc2")
    | _replicated("*_layernorm.*", "*.layer_norm_bias", "*.ls[12]")
    | _replicated("*class_token", "*conv1.*", "*position_embeddings.*")
    | _replicated("*.patch_embed.*", "*.pos_embed.*", "*.patch_norm.*")
)


def kinds_used(args: Args) -> list[Kind]:
    return [kind for kind in KINDS if kind.used(args)]


def children(layer: Any, framework: Framework) -> dict[str, Kind]:
    """By path, the row of each module of a layer that has weights. A fused norm leaves one that has none."""
    for name, _ in layer.named_parameters(recurse=False):
        raise unknown(f"the parameter {name!r} of {type(layer).__name__}")
    rows = {}
    candidates = {}
    for name, child in layer.named_children():
        if name == "inner_layer":  # hyper-connections wrap it
            rows = {f"{name}.{path}": kind for path, kind in children(child, framework).items()}
        elif next(child.parameters(), None) is not None:
            candidates[name] = [kind for kind in KINDS if _describes(kind, name, type(child), framework)]
            if not candidates[name]:
                raise unknown(f"the module {name!r} ({type(child).__name__}) of {type(layer).__name__}")
    present = {kind.module for kind in rows.values()}
    present |= {_usual(kinds).module for kinds in candidates.values()}
    for name, kinds in candidates.items():
        rows[name] = next((kind for kind in kinds if kind.beside and kind.beside in present), _usual(kinds))
    return rows


def _usual(kinds: list[Kind]) -> Kind:
    """Of the rows that describe one module, that which holds whatever else the layer has."""
    return next((kind for kind in kinds if not kind.beside), kinds[0])


def _describes(kind: Kind, attribute: str, module_class: type, framework: Framework) -> bool:
    """Whether this row is for a module of this class, under this attribute of a layer."""
    if framework == "megatron":
        bases = [base.__name__ for base in module_class.__mro__]
        return attribute in kind.megatron and kind.megatron_class in bases
    return attribute in kind.transformers and re.search(kind.transformers_class, module_class.__name__) is not None


def layer_sharding(name: str, kinds: Mapping[str, Kind]) -> Sharding:
    """How TP cuts a parameter of a Megatron layer, whose children are of these kinds."""
    name = _norm_bias_as_weight(name)
    for path, kind in kinds.items():
        leaf = name.removeprefix(f"{path}.")
        if leaf != name and leaf in kind.parameters:
            return kind.parameters[leaf]
    raise _unknown_axis(name)


def outer_sharding(name: str) -> Sharding:
    """How TP cuts a parameter of Megatron's language model that is in no layer."""
    return _first_fitting(_norm_bias_as_weight(name), _OUTER)


def tower_sharding(name: str) -> Sharding:
    """How TP cuts a parameter of a tower or a projector that is made of Megatron's layers."""
    return _first_fitting(name, _TOWERS)


def _norm_bias_as_weight(name: str) -> str:
    """A LayerNorm's bias lies as its weight does, so the rows list only the weight."""
    return re.sub(r"(norm[._])bias$", r"\1weight", name)


def _first_fitting(name: str, patterns: Mapping[str, Sharding]) -> Sharding:
    for pattern, sharding in patterns.items():
        if fnmatchcase(name, pattern):
            return sharding
    raise _unknown_axis(name)


def _unknown_axis(name: str) -> InputError:
    return unknown(f"the tensor-parallel axis of Megatron's {name!r}")


def unknown(what: str) -> InputError:
    return InputError(f"The forward check does not know {what}, so it cannot prove this model. Use --verify bytes.")
