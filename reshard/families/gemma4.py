"""Gemma 4: sliding and full layers of two shapes, and towers.

One with experts has a dense MLP beside them. One without may have per-layer embeddings, and share keys and values.
"""

import dataclasses

from reshard import gap_names
from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.family import Config, Family, Field, HardCoded, Prefixes
from reshard.families.gemma3 import GEMMA
from reshard.families.gemma4_towers import TOWERS
from reshard.families.multimodal import Multimodal
from reshard.loaders import BRIDGE, Build
from reshard.model import Arch

_PARTIAL = "partial_rotary_factor"
_FULL_ROPE = {"rope_type": "proportional", _PARTIAL: 0.25, "rope_theta": 1e6}
_SLIDING_ROPE = {"rope_theta": 1e4}
_USUAL_ROPE = fields.rope_by_kind(_FULL_ROPE, _SLIDING_ROPE)


def _given_full_rope(config: Config) -> Config:
    return (config.get("rope_parameters") or {}).get("full_attention") or {}


def _read_rope(config: Config, known: Config) -> Config:
    """transformers does not complete a given RoPE with the usual one's type and fraction."""
    if not _given_full_rope(config):
        return _USUAL_ROPE.read(config, known)
    return fields.rope_by_kind({"rope_theta": _FULL_ROPE["rope_theta"]}, _SLIDING_ROPE).read(config, known)


def _bridge_has_the_fractions(config: Config, arch: Arch) -> bool:
    in_bridge = _given_full_rope(config).get(_PARTIAL, _FULL_ROPE[_PARTIAL])
    return bool(arch.rope_fraction == 1 and in_bridge == (arch.get("sliding.full_fraction") or 1))


_ROPE_IN_BRIDGE = (
    hard_coded.UNSCALED_ROPE,
    HardCoded(
        gap_names.ROPE_PARAMETERS,
        _bridge_has_the_fractions,
        f"plain RoPE in the sliding layers and proportional RoPE in the rest, where {_PARTIAL} defaults to 0.25",
    ),
)


def _full_layers(config: Config, known: Config) -> Config:
    """transformers 5 keeps their sizes layer by layer."""
    layers = [config["per_layer_config"][layer] for layer in config.get("per_layer_config") or ()]
    sizes = {(layer.get("head_dim"), layer.get("num_key_value_heads")) for layer in layers}
    if len(sizes) > 1 or known["layers"] - 1 in known["window_layers"]:
        raise ValueError("the full layers must be alike, and the last layer one of them")
    size, heads = sizes.pop() if sizes else (None, None)
    if not heads and known["sliding.keys_are_values"]:
        heads = known["sliding.full_kv_heads"]
    return {
        "sliding.full_head_dim": size or known["sliding.full_head_dim"],
        "sliding.full_kv_heads": heads or known["kv_heads"],
    }


def _causal(config: Config, known: Config) -> Config:
    return {"causal": known["causal"] and config.get("use_bidirectional_attention") != "all"}


def _follows(config: Config, known: Config) -> Config:
    """The sizes that count only where a switch is on."""
    width = known["layer_inputs.width"]
    if width and known["layer_inputs.tokens"] < known["vocab"]:
        raise ValueError("vocab_size_per_layer_input is below vocab_size, so some tokens have no per-layer embedding")
    return {
        "layer_inputs.tokens": known["layer_inputs.tokens"] if width else 0,
        "double_mlp.last": known["shared_kv.last"] if known["double_mlp.on"] else 0,
    }


_COMMON = (
    *GEMMA,
    Field(_read_rope, _USUAL_ROPE.write),
    fields.window(512, layers=lambda i, config: (i + 1) % 6 > 0 and i + 1 < config["num_hidden_layers"]),
    *fields.keys(
        sliding__keys_are_values=("attention_k_eq_v", False),
        sliding__full_head_dim=("global_head_dim", 512),
        sliding__full_kv_heads=("num_global_key_value_heads", 0),
    ),
    Field(_full_layers, lambda arch: {}),
    fields.fixed(attention_scale=1.0),
    Field(_causal, lambda arch: {}),
    fields.for_images(use_bidirectional_attention=None),
)
_DENSE = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    fields=(
        *_COMMON,
        fields.only("enable_moe_block", False),
        fields.fixed(scaled_layer__on=True),
        *fields.keys(
            layer_inputs__width=("hidden_size_per_layer_input", 256),
            layer_inputs__tokens=("vocab_size_per_layer_input", 262144),
            shared_kv__last=("num_kv_shared_layers", 0),
            double_mlp__on=("use_double_wide_mlp", False),
        ),
        Field(_follows, lambda arch: {}),
        fields.ignored("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size"),
    ),
    names={
        **names.DENSE,
        **names.SANDWICH,
        "layer_scale": "layer_scalar",
        "layer_input.gate": "per_layer_input_gate.weight",
        "layer_input.out": "per_layer_projection.weight",
        "layer_input.norm": "post_per_layer_input_norm.weight",
        "layer_inputs.table": "{body}embed_tokens_per_layer.weight",
        "layer_inputs.proj": "{body}per_layer_model_projection.weight",
        "layer_inputs.norm": "{body}per_layer_projection_norm.weight",
    },
    hard_coded={BRIDGE: (*_ROPE_IN_BRIDGE, hard_coded.TIED)},
    readings=(engine_keys.SOME_LAYER_SLIDES,),
)
_SPARSE = dataclasses.replace(
    _DENSE,
    fields=(
        *_COMMON,
        fields.only("enable_moe_block", True),
        *fields.keys(
            experts="num_experts",
            top_k="top_k_experts",
            expert_ffn="moe_intermediate_size",
            shared_ffn="intermediate_size",
        ),
        fields.EVERY_LAYER_SPARSE,
        fields.fixed(parallel_moe__on=True),
        *(fields.only(name, 0) for name in ("hidden_size_per_layer_input", "num_kv_shared_layers")),
        fields.ignored("use_double_wide_mlp", "vocab_size_per_layer_input"),  # of the two parts refused above
    ),
    names={
        **names.DENSE,
        **names.SANDWICH,
        **names.mlp("shared", "mlp"),
        **names.fused_experts("experts.gate_up_proj", "experts.down_proj"),
        "mlp_norm": "pre_feedforward_layernorm_2.weight",
        "shared_norm": "pre_feedforward_layernorm.weight",
        "shared_post_norm": "post_feedforward_layernorm_1.weight",
        "routed_post_norm": "post_feedforward_layernorm_2.weight",
        "router": "router.proj.weight",
        "router.input_scale": "router.scale",
        "router.expert_scale": "router.per_expert_scale",
        "layer_scale": "layer_scalar",
    },
    hard_coded={BRIDGE: _ROPE_IN_BRIDGE},
)


def _text(config: Config) -> Family:
    text = config.get("text_config")
    has_experts = (text if isinstance(text, dict) else config).get("enable_moe_block")
    return _SPARSE if has_experts else _DENSE


GEMMA4 = Multimodal(
    "gemma4",
    "Gemma4ForConditionalGeneration",
    text_key="text_config",
    language=_text,
    tower=(
        fields.for_images(
            hidden_activation="gelu_pytorch_tanh", rms_norm_eps=1e-6, pooling_kernel_size=3, rope_parameters=None
        ),
        fields.ignored("max_position_embeddings", "default_output_length", "global_head_dim"),
    ),
    joint=(TOWERS, fields.ignored("vision_soft_tokens_per_image")),
    prefixes=(Prefixes("model.language_model.", "", "model."),),
    builds=(
        Build(  # its own router normalises the chosen scores
            BRIDGE,
            tower="",
            style="gemma4",
            saved_as="Gemma4TextConfig Gemma4VisionConfig",
            own_settings="transformer_layer_spec moe_router_pre_softmax=True scale_embeddings_by_hidden_size=True",
        ),
    ),
    audio=True,
)
