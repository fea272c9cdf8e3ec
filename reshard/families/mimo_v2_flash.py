"""MiMo-V2-Flash: sliding layers with sinks and twice the KV heads, and values narrower than keys."""

from reshard.engines import TRANSFORMERS
from reshard.families import engine_keys, fields, names
from reshard.families.deepseek_v2 import ROUTED_EXPERTS
from reshard.families.family import Config, Family, Field, InMemory, Prefixes
from reshard.loaders import BRIDGE, Build
from reshard.model import Arch

_ROPE = {"partial_rotary_factor": 0.334}
_MTP_LAYER = "{body}mtp.layers.{mtp}."


def _window_size(config: Config, known: Config) -> Config:
    """The release's key leaves out the token itself."""
    if config.get("sliding_window_size") is None or not known["window"]:
        return {}
    return {"window": fields.count(config, "sliding_window_size") + 1}


def _slides(layer: int, config: Config) -> bool:
    if marks := config.get("hybrid_layer_pattern"):
        return bool(marks[layer])
    return layer > 0 and (layer + 1) % 6 > 0


def _has_experts(layer: int, config: Config) -> bool:
    if marks := config.get("moe_layer_freq"):
        return bool(marks[layer])
    return layer > 0


def _ignore_rope_type(config: Config, known: Config) -> Config:
    return fields.ignored("rope_type").read(config.get("rope_parameters") or {}, known)


def _fraction(config: Config, known: Config) -> Config:
    """The engines read this key, and transformers only the one in rope_parameters."""
    if config.get("partial_rotary_factor") == known["rope_fraction"]:
        return {}
    return fields.only("partial_rotary_factor", 0.334).read(config, known)


def _plain_rope(config: Config, arch: Arch) -> Config:
    """SGLang stops at rope_parameters by kind of layer, unless a type beside them says that RoPE is not scaled."""
    given = config.get("rope_parameters")
    if not given:
        return {}
    by_kind = {name: value for name, value in given.items() if name != "rope_type"}
    return {"rope_parameters": by_kind if arch.rope_scaling else {**by_kind, "rope_type": "default"}}


def _layer_lists(config: Config, arch: Arch) -> Config:
    """transformers does not read the release's two lists of layers. Without its own, it takes the release's pattern."""
    layers = range(arch.layers)
    lists = {}
    usually_sliding = tuple(layer for layer in layers if layer > 0 and (layer + 1) % 6 != 0)
    if not config.get("layer_types") and arch.window_layers != usually_sliding:
        lists["layer_types"] = [
            "sliding_attention" if layer in arch.window_layers else "full_attention" for layer in layers
        ]
    if not config.get("mlp_layer_types") and arch.moe_layers != tuple(layers[1:]):
        lists["mlp_layer_types"] = ["sparse" if layer in arch.moe_layers else "dense" for layer in layers]
    return lists


# The engines read only the release's keys, and transformers has other names for most of them.
_READINGS = (
    engine_keys.marks("hybrid_layer_pattern", "window_layers"),
    engine_keys.marks("moe_layer_freq", "moe_layers"),
    engine_keys.key("layernorm_epsilon", lambda arch: arch.norm_eps),
    engine_keys.key("rope_theta", lambda arch: arch.rope_theta),
    engine_keys.key("swa_rope_theta", lambda arch: arch.get("sliding.theta")),
    engine_keys.key("partial_rotary_factor", lambda arch: arch.rope_fraction),
    engine_keys.key("swa_num_attention_heads", lambda arch: arch.heads),
    engine_keys.key("swa_num_key_value_heads", lambda arch: 2 * arch.kv_heads),
    engine_keys.key("swa_head_dim", lambda arch: arch.head_dim),
    engine_keys.key("swa_v_head_dim", lambda arch: arch.get("gqa.value_dim")),
    engine_keys.exactly(lambda config, arch: {"sliding_window_size": arch.window - 1} if arch.window else {}),
    engine_keys.exactly(_plain_rope),
    engine_keys.exactly(_layer_lists)._replace(engines=[TRANSFORMERS]),
    engine_keys.SOME_LAYER_SLIDES,
    *engine_keys.needed(scoring_func="sigmoid", topk_method="noaux_tc", add_swa_attention_sink_bias=True),
    engine_keys.usually(lambda arch: {"attention_chunk_size": arch.window - 1} if arch.window else {}),
    engine_keys.usual(add_full_attention_sink_bias=False, attention_bias=False),
)

MIMO_V2_FLASH = Family(
    "mimo_v2_flash",
    "MiMoV2FlashForCausalLM",
    fields=(
        *fields.sizes(max_positions=131072, norm_eps=1e-5),
        fields.key("norm_eps", "rms_norm_eps", "layernorm_epsilon", default=1e-5),
        fields.heads(kv_heads=4, head_dim=192),
        fields.rope_by_kind(_ROPE | {"rope_theta": 5e6}, _ROPE | {"rope_theta": 1e4}, ("rope_theta", "swa_rope_theta")),
        fields.window(129, layers=_slides),
        Field(_window_size, lambda arch: {}),
        *ROUTED_EXPERTS,
        *fields.keys(gqa__value_dim=("v_head_dim", 128), normalise_top_k=("norm_topk_prob", True)),
        *fields.keys(routed_scale=("routed_scaling_factor", 1.0), groups=("n_group", 1), top_groups=("topk_group", 1)),
        fields.nullable("constants.value_scale", "attention_value_scale", 0.707),
        fields.sparse_layers(_has_experts),
        fields.derived("sliding.sliding_kv_heads", lambda known: 2 * known["kv_heads"]),
        fields.fixed(scoring="sigmoid", score_bias=True, sliding__sliding_sinks=True, sliding__spare_token=True),
        fields.fixed(mtp__mlp="dense"),  # no key counts the MTP layers
        *fields.assumed(scoring_func="sigmoid", topk_method="noaux_tc"),
        Field(_fraction, lambda arch: {}),
        Field(_ignore_rope_type, lambda arch: {}),
        *fields.assumed(add_swa_attention_sink_bias=True, add_full_attention_sink_bias=False, n_shared_experts=None),
        # The tensors prove most of these, and the lists above outrank the rest.
        fields.ignored("swa_num_attention_heads", "swa_num_key_value_heads", "swa_head_dim", "swa_v_head_dim"),
        fields.ignored("attention_chunk_size", "hybrid_layer_pattern", "moe_layer_freq"),
    ),
    names={
        **names.MOE,
        "attn.sinks": "self_attn.attention_sink_bias",
        **names.BIAS_INSIDE,
        "mtp.embed_norm": "enorm.weight",
        "mtp.hidden_norm": "hnorm.weight",
        "mtp.proj": "eh_proj.weight",
        "mtp.norm": "final_layernorm.weight",
    },
    mtp_names={"mlp_norm": "pre_mlp_layernorm.weight"},
    prefixes=(Prefixes(mtp=_MTP_LAYER, mtp_layer=_MTP_LAYER),),
    in_memory=InMemory({r"\.attention_sink_bias$": ".sinks"}),
    other_names=(names.IN_MEMORY, {"attn.sinks": "self_attn.sinks"}),
    builds=(Build(BRIDGE, saved_as="MiMoV2FlashModelProvider", own_settings="transformer_layer_spec"),),
    readings=_READINGS,
)
