"""The check's own row for each kind of block, written from the frameworks and not from the converter's tables."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reshard.forward.arguments import KDA_GATES, PATTERN, Args
from reshard.forward.modules.axes import (
    COLUMN_PARALLEL,
    IN_THIRDS,
    LATENT_ATTENTION,
    MAMBA_CONV,
    REPLICATED,
    Sharding,
    column_parallel,
    deltanet_sections,
    mamba_sections,
    mlp_axes,
    replicated,
    row_parallel,
)

# The probes of a layer's attention beyond the prompt.
FAR = "attention_far"
REACH = "attention_reach"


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


def _norm(module: str, transformers: str, megatron: str = "", beside: str = "") -> Kind:
    return Kind(
        "a norm",
        module,
        transformers=(transformers,),
        megatron=(megatron,) if megatron else (),
        beside=beside,
        parameters=replicated("weight"),
    )


def _streams(module: str, transformers: str, beside: str = "") -> Kind:
    return Kind(
        "hyper-connections",
        module,
        transformers=(transformers,),
        megatron=("hyper_connection",),
        beside=beside,
        parameters=replicated("mapping_proj.weight", "bias", "alpha_pre", "alpha_post", "alpha_res"),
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


MLPS = ("mlp", "block_sparse_moe", "feed_forward", "mixer")  # transformers' attributes
_INDEXER = "core_attention.indexer."
_COMPRESSOR = ("ape", "linear_wkv.weight", "linear_wgate.weight", "norm.weight")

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
        parameters=LATENT_ATTENTION
        | replicated("linear_wq_b.weight", "linear_wk.weight", "linear_weights_proj.weight", below=_INDEXER)
        | replicated("k_norm.weight", "k_norm.bias", below=_INDEXER)
        | replicated("index_kpool_compress_ape", "index_kpool_compress_gate", below=_INDEXER),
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
        parameters=replicated("linear_q_down_proj.weight", "linear_q_up_proj.weight", "linear_kv_proj.weight")
        | replicated("q_layernorm.weight", "kv_layernorm.weight", "linear_o_group_proj", "linear_proj.weight")
        | replicated("core_attention.attn_sink")
        | replicated(*_COMPRESSOR, below="core_attention.compressor.")
        | replicated(*_COMPRESSOR, below=f"{_INDEXER}compressor.")
        | replicated("linear_wq_b.weight", "linear_weights_proj.weight", below=_INDEXER),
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
        parameters={"in_proj.weight": IN_THIRDS, "conv1d.weight": IN_THIRDS}
        | dict.fromkeys(("A_log", "dt_bias", "beta_proj.weight", "f_b_proj.weight", "g_b_proj.weight"), COLUMN_PARALLEL)
        | replicated("f_a_proj.weight", "g_a_proj.weight", "out_norm.weight")
        | row_parallel("out_proj"),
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
        parameters=column_parallel("in_proj", Sharding(0, mamba_sections))
        | {"conv1d_weight": MAMBA_CONV, "conv1d_bias": MAMBA_CONV}
        | dict.fromkeys(("A_log", "D", "dt_bias", "norm.weight"), COLUMN_PARALLEL)
        | row_parallel("out_proj"),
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
        parameters=column_parallel("linear_qkv")
        | row_parallel("linear_proj")
        | replicated("q_layernorm.weight", "k_layernorm.weight")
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
        parameters=LATENT_ATTENTION,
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
        parameters=column_parallel("in_proj", Sharding(0, deltanet_sections))
        | {"conv1d.weight": Sharding(0, lambda args: deltanet_sections(args)[:3])}
        | {"A_log": COLUMN_PARALLEL, "dt_bias": COLUMN_PARALLEL, "out_norm.weight": REPLICATED}
        | row_parallel("out_proj"),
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
        parameters=mlp_axes("experts.")
        | mlp_axes("shared_experts.")
        | replicated("router.weight", "router.bias", "router.expert_bias", "shared_experts.gate_weight")
        | replicated("router.tid2eid", "fc1_latent_proj.weight", "fc2_latent_proj.weight"),
    ),
    Kind(
        "a dense MLP",
        "mlp",
        transformers=("mlp",),
        megatron=("mlp",),
        megatron_class="MLP",
        parameters=mlp_axes(),
        fused_norms={"pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight"},
    ),
    _norm("dense_output_norm", "post_feedforward_layernorm_1"),
    _norm("experts_output_norm", "post_feedforward_layernorm_2"),
    _norm("mlp_output_norm", "post_feedforward_layernorm"),
    Kind("a gated residual add", transformers=("post_feedforward_residual_gate",)),
    Kind("a layer", "residual"),
    Kind("an MTP layer's output", "mtp_norm"),
)
