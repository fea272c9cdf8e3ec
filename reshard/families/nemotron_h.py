"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without positions, an ungated MLP, or experts."""

import math

from reshard.engines import SGLANG
from reshard.families import engine_keys, fields, names
from reshard.families.deepseek_v2 import ROUTED_EXPERTS
from reshard.families.family import Config, Family, Field, Fused, Names, Prefixes
from reshard.loaders import BRIDGE, CORE, SWIFT, Build
from reshard.model import Arch

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}


def _pattern(config: Config, prefix: str, usual: str) -> str:
    old = config.get(f"{prefix}hybrid_override_pattern")
    listed = config.get(f"{prefix}layers_block_type")
    pattern = "".join(_LETTERS[kind] for kind in listed or ()) or old or usual
    if set(pattern) - set("M*-E") or len(pattern) > fields.MAX_COUNT["layers"]:
        raise ValueError(f"the layers' pattern is {pattern[:40]!r}")
    return pattern


def _read_layers(config: Config, _: Config) -> Config:
    pattern = _pattern(config, "", "ME*-")
    mtp = _pattern(config, "mtp_", "*E")
    if "M" not in pattern or mtp not in ("*E", "*-"):
        raise ValueError("a Nemotron-H needs a Mamba layer, and attention and then an MLP in its MTP layer")
    experts = _layers_of("E", pattern)
    values: dict[str, object] = {
        "layers": len(pattern),
        "moe_layers": experts,
        "mamba.layers": _layers_of("M", pattern),
        "mamba.attention_layers": _layers_of("*", pattern),
        "mtp.mlp": "sparse" if experts and mtp == "*E" else "dense",
    }
    if experts:
        for field in _EXPERTS:
            values.update(field.read(config, values))
    return values


def _layers_of(letter: str, pattern: str) -> tuple[int, ...]:
    return tuple(layer for layer, kind in enumerate(pattern) if kind == letter)


def _letter(layer: int, arch: Arch) -> str:
    if layer in arch.get("mamba.layers"):
        return "M"
    if layer in arch.get("mamba.attention_layers"):
        return "*"
    return "E" if layer in arch.moe_layers else "-"


def _write_layers(arch: Arch) -> Config:
    config: dict[str, object] = {
        "hybrid_override_pattern": "".join(_letter(layer, arch) for layer in range(arch.layers)),
        "num_hidden_layers": arch.layers,
        "mtp_hybrid_override_pattern": "*-" if arch.moe_layers and arch.get("mtp.mlp") == "dense" else "*E",
    }
    if arch.moe_layers:
        for field in _EXPERTS:
            config.update(field.write(arch))
    return config


def _unclamped(config: Config, _: Config) -> Config:
    low, high = config.get("time_step_limit") or (0, math.inf)
    if low or (type(high) in (int, float) and high < 1e30):
        raise ValueError("time_step_limit clamps Mamba's steps, which Megatron cannot")
    return {}


_EXPERTS = (
    *ROUTED_EXPERTS,
    *fields.keys(
        shared_ffn="moe_shared_expert_intermediate_size",
        normalise_top_k=("norm_topk_prob", True),
        routed_scale=("routed_scaling_factor", 1.0),
        groups=("n_group", 1),
        top_groups=("topk_group", 1),
    ),
    fields.nullable("moe.latent", "moe_latent_size", absent=0),
    fields.fixed(scoring="sigmoid", score_bias=True),
)
_UNHEEDED = """
    chunk_size expand hidden_dropout mamba_ssm_cache_dtype moe_shared_expert_overlap n_shared_experts norm_eps
    num_hidden_layers num_logits_to_keep partial_rotary_factor rescale_prenorm_residual residual_in_fp32 rope_theta
    sliding_window time_step_floor time_step_max time_step_min use_mamba_kernels
"""
_NAMES: Names = {
    **{f"attn.{x}": f"mixer.{x[0]}_proj.weight" for x in ("q", "k", "v", "out")},
    **names.mlp("mlp", "mixer"),
    **names.mlp("experts", "mixer.experts.{}"),
    **names.mlp("shared", "mixer.shared_experts"),
    "attn_norm": "norm.weight",
    "mlp_norm": "norm.weight",
    "router": "mixer.gate.weight",
    "router.score_bias": "mixer.gate.e_score_correction_bias",
    "latent.down": "mixer.fc1_latent_proj.weight",
    "latent.up": "mixer.fc2_latent_proj.weight",
}


def _state_groups(config: Config, arch: Arch) -> Config:
    """SGLang builds Mamba's projections from mamba_n_groups, which is 8 if absent, and only its cache from n_groups."""
    groups = arch.get("mamba.state_groups")
    if config.get("mamba_n_groups", 8) == groups:
        return {}
    return {"mamba_n_groups": groups}


NEMOTRON_H = Family(
    "nemotron_h",
    "NemotronHForCausalLM",
    fields=(
        Field(_read_layers, _write_layers),
        *fields.keys(
            hidden="hidden_size",
            heads="num_attention_heads",
            ffn="intermediate_size",
            vocab="vocab_size",
            max_positions=("max_position_embeddings", 4096),
            tied=("tie_word_embeddings", False),
            norm_eps=("layer_norm_epsilon", 1e-5),
            mtp_layers=(fields.MTP_KEY, 0),
            mamba__count="mamba_num_heads",
            mamba__size="mamba_head_dim",
        ),
        fields.heads(kv_heads=8, head_dim=128),
        fields.key("mamba.state", "ssm_state_size"),
        fields.key("mamba.state_groups", "n_groups", "mamba_n_groups"),
        fields.key("mamba.taps", "conv_kernel", "mamba_d_conv", default=4),
        fields.fixed(activation="squared_relu"),
        Field(_unclamped, lambda arch: {}),
        *fields.assumed(mlp_hidden_act="relu2", mamba_hidden_act="silu", use_conv_bias=True, use_bias=False),
        *fields.assumed(mamba_proj_bias=False, mlp_bias=False, attention_bias=False),
        fields.ignored(*_UNHEEDED.split()),
    ),
    names={
        **_NAMES,
        **{f"mamba.{x}": f"mixer.{x}_proj.weight" for x in ("in", "out")},
        "mamba.conv": "mixer.conv1d.weight",
        "mamba.dt_bias": "mixer.dt_bias",
        "mamba.a_log": "mixer.A_log",
        "mamba.skip": "mixer.D",
        "mamba.norm": "mixer.norm.weight",
        "mtp.embed_norm": "0.enorm.weight",
        "mtp.hidden_norm": "0.hnorm.weight",
        "mtp.proj": "0.eh_proj.weight",
        "mtp.norm": "1.final_layernorm.weight",
    },
    # An MTP layer is two of theirs: attention, and then an MLP.
    mtp_names={name: f"0.{key}" if name.startswith("attn") else f"1.{key}" for name, key in _NAMES.items()},
    other_names=({f"experts.{x}": Fused(f"mixer.experts.{x}_proj", (x,)) for x in ("up", "down")},),
    prefixes=tuple(
        Prefixes(
            body,
            embed="{body}embeddings.weight",
            norm="{body}norm_f.weight",
            mtp="mtp.layers.",
            mtp_layer="mtp.layers.",
        )
        for body in ("backbone.", "model.")
    ),
    resaved={r"\.embedding\.weight$": ".embeddings.weight"},
    builds=tuple(Build(loader, hybrid=True) for loader in (BRIDGE, CORE, SWIFT)),
    readings=(
        engine_keys.exactly(_state_groups)._replace(engines=[SGLANG]),
        engine_keys.key("n_shared_experts", lambda arch: 1, absent=1),  # they multiply the shared expert's width by it
        engine_keys.usual(
            mlp_hidden_act="relu2", mamba_hidden_act="silu", use_conv_bias=True, use_bias=False, mlp_bias=False
        ),
        engine_keys.usual(chunk_size=128, mamba_ssm_cache_dtype="float32"),
    ),
)
