"""Step-3.5: a gate for each head, more heads in the sliding layers, and limits on some layers' activations.

The release gives most settings as lists, which go on through the MTP layers. transformers reads those too.
"""

from typing import Any

from reshard import gap_names
from reshard.engines import SGLANG, TRANSFORMERS
from reshard.families import engine_keys, fields, names
from reshard.families.family import Config, Family, Field, Fused, HardCoded, NoFamilyError, Reading
from reshard.families.rope import HEEDED, ORIGINAL
from reshard.loaders import BRIDGE, Build
from reshard.model import Arch

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_LIMITS = {"clamps.routed": "swiglu_limits", "clamps.shared": "swiglu_limits_shared"}


def _kinds(arch: Arch) -> list[str]:
    return [_SLIDING if i in arch.window_layers or i >= arch.layers else _FULL for i in range(len(arch.stack))]


def _read_heads(config: Config, known: Config) -> Config:
    other = config.get("attention_other_setting") or {}
    usual = {"attention_type": _SLIDING, "num_attention_groups": known["kv_heads"]}
    for field in fields.assumed(**usual, head_dim=known["head_dim"], true_head_dim=known["head_dim"]):
        field.read(other, known)
    fields.only("query_pre_attn_scalar", known["head_dim"]).read(config, known)
    heads = fields.count(other, "num_attention_heads", default=known["heads"])
    heads = config.get("num_sliding_attention_heads") or heads
    by_layer = config.get("per_layer_config") or {}
    wanted = {layer: {"num_attention_heads": heads} for layer in known["window_layers"]}
    if by_layer and {int(layer): sizes for layer, sizes in by_layer.items()} != wanted:
        raise ValueError("per_layer_config does more than give the sliding layers their heads")
    return {"sliding.sliding_heads": fields.count({"heads": heads}, "heads", fields.MAX_COUNT["heads"])}


def _write_heads(arch: Arch) -> Config:
    sizes = {"num_attention_groups": arch.kv_heads, "head_dim": arch.head_dim, "true_head_dim": arch.head_dim}
    heads = arch.get("sliding.sliding_heads") or arch.heads
    other = {"attention_type": _SLIDING, "num_attention_heads": heads, **sizes}
    return {"attention_other_setting": other, "layer_types": _kinds(arch)}


def _rope_of(config: Config, known: Config, kind: str) -> Config:
    """The RoPE of one kind of layer. transformers takes the first such layer's for all, and the engines each one's."""
    listed: dict[str, Any] = {}
    layers = [i for i in range(known["layers"]) if (i in known["window_layers"]) == (kind == _SLIDING)]
    for name, key in (("rope_theta", "rope_theta"), ("partial_rotary_factor", "partial_rotary_factors")):
        given = config.get(key)
        values = {given[layer] for layer in layers} if isinstance(given, list) and given else {given or None}
        if len(values) > 1:
            raise NoFamilyError(f"config.json's {key} differs between layers of one kind, which reshard cannot map.")
        listed[name] = next(iter(values), None)
    scaling = config.get("rope_scaling") or {}
    _require_spelt_out(scaling)
    if kind == _FULL:
        listed |= {name: scaling[name] for name in scaling}  # key by key, so that each counts as read
    by_kind = (config.get("rope_parameters") or {}).get(kind)
    return fields.rope().read({"rope_parameters": by_kind or listed}, known)


def _require_spelt_out(scaling: Config) -> None:
    """For this model, transformers ignores the older key `type`, and supplies no original length."""
    kind = scaling.get("rope_type")
    if kind is None and scaling.get("type") not in (None, "default"):
        raise ValueError("rope_scaling must name its kind as rope_type")
    if ORIGINAL in HEEDED.get(kind or "", ()) and ORIGINAL not in scaling:
        raise ValueError(f"rope_scaling needs {ORIGINAL}")


def _read_rope(config: Config, known: Config) -> Config:
    full = _rope_of(config, known, _FULL)
    sliding = _rope_of(config, known, _SLIDING)
    scaled_kinds = config.get("yarn_only_types") or [_FULL]
    if sliding["rope_scaling"] or (full["rope_scaling"] and scaled_kinds != [_FULL]):
        raise NoFamilyError("config.json scales RoPE in other layers than the full ones, which reshard cannot map.")
    if not all(config.get("use_rope_layers") or ()):
        raise NoFamilyError("config.json's use_rope_layers leaves out a layer, which transformers does not compute.")
    return {**full, "sliding.theta": sliding["rope_theta"], "sliding.sliding_fraction": sliding["rope_fraction"]}


def _write_rope(arch: Arch) -> Config:
    thetas = {_FULL: arch.rope_theta, _SLIDING: arch.get("sliding.theta") or arch.rope_theta}
    fractions = {_FULL: arch.rope_fraction, _SLIDING: arch.get("sliding.sliding_fraction") or 1.0}
    config: dict[str, Any] = {
        "rope_theta": [thetas[kind] for kind in _kinds(arch)],
        "partial_rotary_factors": [fractions[kind] for kind in _kinds(arch)],
        "rope_scaling": dict(arch.rope_scaling) or None,
        "yarn_only_types": [_FULL],
    }
    if len(arch.window_layers) in (0, arch.layers):  # the lists then have no place for the other kind
        plain = {"rope_type": "default"}
        by_kind = {
            kind: plain | {"rope_theta": thetas[kind], "partial_rotary_factor": fractions[kind]} for kind in thetas
        }
        config["rope_parameters"] = by_kind | {_FULL: by_kind[_FULL] | dict(arch.rope_scaling)}
    return config


def _has_experts(layer: int, config: Config) -> bool:
    listed = config.get("moe_layers_enum")
    if listed is not None:
        items = listed.split(",") if isinstance(listed, str) else listed
        return layer in {int(item) for item in items if str(item).strip()}
    marks = config.get("moe_layer_freq")
    return bool(marks[layer]) if marks else layer >= 3


def _write_experts(arch: Arch) -> Config:
    return {"moe_layers_enum": ",".join(map(str, arch.moe_layers))}


def _read_limits(config: Config, known: Config) -> Config:
    values = {}
    for field, key in _LIMITS.items():
        limits = [float(limit or 0) for limit in config.get(key) or [0] * known["layers"]]
        if len(limits) < known["layers"] or not all(0 <= limit < 1e30 for limit in limits):
            raise ValueError(f"{key} needs a number of 0 or more for each layer")
        if known["mtp_layers"] and any(limits[known["layers"] :]):
            raise NoFamilyError(f"config.json's {key} has a limit for an MTP layer, which reshard cannot map.")
        values[field] = tuple(limits[: known["layers"]])
    return values


def _write_limits(arch: Arch) -> Config:
    return {key: [*arch.get(field), *[0.0] * arch.mtp_layers] for field, key in _LIMITS.items()}


def _require_usual_mtp(config: Config, known: Config) -> Config:
    kinds = [*(config.get("layer_types") or ())[known["layers"] :], *(config.get("mtp_layer_types") or ())]
    mlps = config.get("mtp_mlp_layer_types") or ()
    fields.ignored("moe_layers_enum", "moe_layer_freq").read(config, known)
    if known["mtp_layers"] and ({*kinds} != {_SLIDING} or "sparse" in mlps):
        raise NoFamilyError("config.json's MTP layers are not all sliding and dense, and reshard maps no others.")
    return {}


def _release_keys(config: Config, arch: Arch) -> Config:
    """SGLang reads none of the keys that transformers saves in place of these."""
    sizes = {"num_attention_groups": arch.kv_heads, "moe_num_experts": arch.experts, "moe_top_k": arch.top_k}
    keys = {**sizes, **_write_heads(arch), **_write_rope(arch), **_write_experts(arch), **_write_limits(arch)}
    return {name: value for name, value in keys.items() if name not in config and value is not None}


def _has_padding_id(config: Config, arch: Arch) -> bool:
    """transformers refuses a null one, and takes 1 where there is none."""
    return config.get("pad_token_id", 1) is not None


_ALWAYS = {
    **dict.fromkeys(("use_head_wise_attn_gate", "use_moe_router_bias", "norm_expert_weight", "use_qk_norm"), True),
    "moe_router_activation": "sigmoid",
}
# Megatron Bridge has a config class of its own. It reads none of the keys that transformers saves in place of these.
_READ_BY_BRIDGE = (
    *("rope_theta", "partial_rotary_factors", "moe_layers_enum", "attention_other_setting"),
    *("use_qk_norm", "use_moe_router_bias", "moe_router_activation"),
)
_KEYS_FOR_BRIDGE = HardCoded(
    gap_names.CONFIG_KEYS,
    lambda config, _: all(key in config for key in _READ_BY_BRIDGE),
    f"a default for any of these keys that is absent: {', '.join(_READ_BY_BRIDGE)}",
)
_EXPERTS = {f"experts.{part}": Fused(f"moe.{part}_proj.weight", (part,)) for part in ("gate", "up", "down")}

STEP3P5 = Family(
    "step3p5",
    "Step3p5ForCausalLM",
    fields=(
        *fields.sizes(max_positions=128000, norm_eps=1e-5),
        fields.key("kv_heads", "num_attention_groups", "num_key_value_heads", default=8),
        *fields.keys(head_dim=("head_dim", 128), mtp_layers=(fields.MTP_KEY, 0)),
        fields.window(None, layers=lambda *_: False),
        Field(_read_heads, _write_heads),
        Field(_read_rope, _write_rope),
        fields.key("experts", "moe_num_experts", "n_routed_experts", "num_local_experts", default=288),
        fields.key("top_k", "moe_top_k", "num_experts_per_tok", default=8),
        fields.key("shared_ffn", "share_expert_dim", "share_expert_dims", default=1280),
        *fields.keys(expert_ffn=("moe_intermediate_size", 1280), routed_scale=("moe_router_scaling_factor", 1.0)),
        Field(fields.sparse_layers(_has_experts).read, _write_experts),
        Field(_read_limits, _write_limits),
        Field(_require_usual_mtp, lambda arch: {}),
        fields.fixed(activation="silu", qk_norm=True, scoring="sigmoid", score_bias=True, norm__zero_centered=True),
        fields.fixed(gqa__head_gate=True, mtp__mlp="dense", mtp__own_head=True),
        *(fields.only(name, value) for name, value in _ALWAYS.items()),
        *fields.assumed(zero_centered=True, use_moe=True, sink=False, att_impl_type="GQA", tie_word_embeddings=False),
        # The list of layers outranks the first two, and the router's type is no part of the model.
        fields.ignored("moe_layer_offset", "moe_every_n_layer", "need_fp32_gate", "max_seq_len"),
    ),
    names={
        **names.DENSE,
        **names.mlp("shared", "share_expert"),
        **_EXPERTS,
        "attn.gate": "self_attn.g_proj.weight",
        "router": "moe.gate.weight",
        "router.score_bias": "moe.router_bias",
        "mtp.embed_norm": "enorm.weight",
        "mtp.hidden_norm": "hnorm.weight",
        "mtp.proj": "eh_proj.weight",
        "mtp.norm": "transformer.shared_head.norm.weight",
        "mtp.head": "transformer.shared_head.output.weight",
    },
    other_names=(names.IN_MEMORY, names.mlp("experts", "moe.experts.{}")),
    builds=(Build(BRIDGE, saved_as="build_step35_layer_spec", own_settings="transformer_layer_spec"),),
    hard_coded={BRIDGE: (_KEYS_FOR_BRIDGE,)},
    readings=(
        engine_keys.exactly(_release_keys)._replace(engines=[SGLANG]),
        Reading([TRANSFORMERS], _has_padding_id, lambda config, arch: {"pad_token_id": 1}, silent=False),
        *engine_keys.needed(**_ALWAYS, need_fp32_gate=True),
    ),
)
