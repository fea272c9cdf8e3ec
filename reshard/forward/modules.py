"""The check's own row for each kind of block, written from the frameworks and not from the converter's tables.

A module or a parameter that has no row is refused by name. Needs no torch.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from reshard.errors import InputError

Args = Mapping[str, Any]  # Megatron-LM's arguments


class Sharding(NamedTuple):
    """How tensor parallelism cuts a parameter."""

    axis: int | None
    sections: Callable[[Args], Sequence[int]] = lambda args: [1]  # their relative sizes; a rank has its part of each
    duplicated_rows: Callable[[Args], int] | None = None  # where Transformer Engine keeps it whole, and local cuts it


COLUMN_PARALLEL, ROW_PARALLEL, REPLICATED = Sharding(0), Sharding(1), Sharding(None)


@dataclass(frozen=True)
class Kind:
    title: str
    module: str = ""  # the result's name for its output
    parts: tuple[str, ...] = ()  # what else is compared on the way to that output
    transformers: tuple[str, ...] = ()  # the attributes of a layer that may hold it
    megatron: tuple[str, ...] = ()
    megatron_class: str = "Module"
    parameters: Mapping[str, Sharding] = field(default_factory=dict)  # Megatron's, below the module
    fused_norms: Mapping[str, str] = field(default_factory=dict)  # by the local spec's name, Transformer Engine's
    shifts: Mapping[str, int] = field(default_factory=dict)  # what the other framework adds before it stores a weight
    # The rest is for a kind that megatron-core's standard layer spec cannot run everywhere.
    used: Callable[[Args], Any] = lambda args: False
    since: tuple[int, int] = (0, 16)  # the first release of megatron-core that runs it
    config: Args = field(default_factory=dict)  # fields of TransformerConfig
    stand_ins: str = ""  # a file of mcore/stand_ins
    gpu_packages: tuple[str, ...] = ()  # hidden from both frameworks, which then compute in torch


def _column_parallel(name: str, sharding: Sharding = COLUMN_PARALLEL) -> dict[str, Sharding]:
    return {f"{name}.weight": sharding, f"{name}.bias": sharding, f"{name}.layer_norm_weight": REPLICATED}


def _row_parallel(name: str) -> dict[str, Sharding]:
    return {f"{name}.weight": ROW_PARALLEL, f"{name}.bias": REPLICATED}


def _replicated(*names: str) -> dict[str, Sharding]:
    return dict.fromkeys(names, REPLICATED)


def _swiglu(prefix: str = "") -> dict[str, Sharding]:
    gate_and_up = Sharding(0, lambda args: [1, 1])
    return _column_parallel(f"{prefix}linear_fc1", gate_and_up) | _row_parallel(f"{prefix}linear_fc2")


def _norm(module: str, transformers: str, megatron: str, *parts: str) -> Kind:
    return Kind("a norm", module, parts, (transformers,), (megatron,), parameters=_replicated("weight"))


def _deltanet_sections(args: Args) -> list[int]:
    """Query, key, value, z, beta and alpha."""
    heads = args["linear_num_value_heads"]
    keys, values = args["linear_num_key_heads"] * args["linear_key_head_dim"], heads * args["linear_value_head_dim"]
    return [keys, keys, values, values, heads, heads]


# In the order that a token meets them, so that the first to differ is the cause.
KINDS = (
    _norm("attention_norm", "input_layernorm", "input_layernorm"),
    Kind(
        "grouped-query attention",
        "attention",
        transformers=("self_attn",),
        megatron=("self_attention",),
        megatron_class="SelfAttention",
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
        parameters=_column_parallel("linear_q_proj")
        | _column_parallel("linear_q_down_proj", Sharding(0, duplicated_rows=lambda args: args["q_lora_rank"]))
        | _column_parallel("linear_q_up_proj")
        | _column_parallel(
            "linear_kv_down_proj", Sharding(0, duplicated_rows=lambda a: a["kv_lora_rank"] + a["qk_pos_emb_head_dim"])
        )
        | _column_parallel("linear_kv_up_proj")
        | _row_parallel("linear_proj")
        | _replicated("q_layernorm.weight", "kv_layernorm.weight"),
        fused_norms={
            "self_attention.q_layernorm.weight": "self_attention.linear_q_up_proj.layer_norm_weight",
            "self_attention.kv_layernorm.weight": "self_attention.linear_kv_up_proj.layer_norm_weight",
        },
        used=lambda args: args.get("multi_latent_attention"),
        stand_ins="mla",
    ),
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
        used=lambda args: args.get("experimental_attention_variant") == "gated_delta_net",
        config={"deterministic_mode": True, "gdn_kernel_backend": "torch"},
        stand_ins="deltanet",
        gpu_packages=("fla", "causal_conv1d"),
    ),
    # After the kinds whose stand-ins add norms.
    Kind("zero-centred norms", used=lambda args: args.get("layernorm_zero_centered_gamma"), stand_ins="norm"),
    _norm("mlp_norm", "post_attention_layernorm", "pre_mlp_layernorm", "attention_residual"),
    Kind(
        "a mixture of experts",
        "mlp",
        ("router", "routing", "expert", "shared_expert"),
        transformers=("mlp", "block_sparse_moe"),
        megatron=("mlp",),
        megatron_class="MoELayer",
        parameters=_swiglu("experts.")
        | _swiglu("shared_experts.")
        | _replicated("router.weight", "router.bias", "router.expert_bias", "shared_experts.gate_weight"),
    ),
    Kind(
        "a dense MLP",
        "mlp",
        transformers=("mlp",),
        megatron=("mlp",),
        megatron_class="MLP",
        parameters=_swiglu(),
        fused_norms={"pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight"},
    ),
    Kind("a layer", "residual"),
)
MODULES = (
    *("patch_embedding", "embedding", *dict.fromkeys(name for k in KINDS for name in (*k.parts, k.module) if name)),
    *("deepstack", "projector", "final_norm", "output", "score"),
)
PARTS = {part for kind in KINDS for part in kind.parts}
FUSED_NORMS = {local: fused for kind in KINDS for local, fused in kind.fused_norms.items()}
FUSABLE = {kind.module for kind in KINDS for name in kind.megatron if f"{name}.weight" in FUSED_NORMS}

# Megatron's parameters outside the decoder's layers. The first pattern that fits counts.
TABLE, FINAL_NORM, HEAD = "embedding.word_embeddings.weight", "decoder.final_layernorm.weight", "output_layer.weight"
_OUTER = {
    TABLE: COLUMN_PARALLEL,
    FINAL_NORM: REPLICATED,
    HEAD: COLUMN_PARALLEL,
    "visual.*": REPLICATED,  # transformers' own tower
}
_INTERNVIT = {
    **_column_parallel("*.linear_qkv")
    | _column_parallel("*.linear_fc1")
    | {"*.[qk]_layernorm.weight": COLUMN_PARALLEL},
    **_row_parallel("*.linear_proj") | _row_parallel("*.linear_fc2"),
    **_replicated(
        "*_layernorm.*", "*.layer_norm_bias", "*.ls[12]", "*class_token", "*conv1.*", "*position_embeddings.*"
    ),
}


def kinds_used(args: Args) -> list[Kind]:
    return [kind for kind in KINDS if kind.used(args)]


def children(layer: Any, framework: Literal["transformers", "megatron"]) -> dict[str, Kind]:
    """By attribute, the row of each module of a layer that has weights. A fused norm leaves one that has none."""
    for name, _ in layer.named_parameters(recurse=False):
        raise unknown(f"the parameter {name!r} of {type(layer).__name__}")
    found = {}
    for name, child in layer.named_children():
        if next(child.parameters(), None) is None:
            continue
        classes = [base.__name__ for base in type(child).__mro__]
        fitting = [kind for kind in KINDS if name in getattr(kind, framework)]
        if not (fitting := [kind for kind in fitting if framework != "megatron" or kind.megatron_class in classes]):
            raise unknown(f"the module {name!r} ({classes[0]}) of {type(layer).__name__}")
        found[name] = fitting[0]
    return found


def sharding(name: str, kinds: Mapping[str, Kind] | None = None, tower: bool = False) -> Sharding:
    """Of a Megatron parameter: below a layer with these children, or else outside the layers."""
    child, _, rest = name.partition(".")
    if kinds is not None:
        found = kinds[child].parameters.get(rest) if child in kinds else None
    else:
        patterns = _OUTER | _INTERNVIT if tower else _OUTER
        found = next((value for pattern, value in patterns.items() if fnmatchcase(name, pattern)), None)
    if found is None:
        raise unknown(f"the tensor-parallel axis of Megatron's {name!r}")
    return found


def unknown(what: str) -> InputError:
    return InputError(f"The forward check does not know {what}, so it cannot prove this model. Use --verify bytes.")
