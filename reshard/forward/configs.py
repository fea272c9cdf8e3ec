"""What kind of model a config describes, and where its parts are."""

import enum
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

Config = Mapping[str, Any]


class TowerKind(enum.Enum):
    """Whether a model has a vision tower, and whether it is run. One that is has a row in rank/vision/table.py."""

    NONE = enum.auto()
    ALONE = enum.auto()  # an InternViT with no language model
    LLAVA = enum.auto()  # an InternViT before a language model, which Megatron builds from its own layers
    JOINED = enum.auto()  # any other tower before a language model
    IDLE = enum.auto()  # only the language model is run


class ModelType(NamedTuple):
    """What the check must know about a `model_type`. A plain language model needs no row."""

    tower: TowerKind = TowerKind.NONE
    runs_as: str | None = None  # transformers' type for the same model
    defaults: Config = MappingProxyType({})  # of its own config class, where those of `runs_as` differ
    own_classes: tuple[str, ...] = ()  # the starts of the names of its classes that transformers has no model for
    fused_qkv: bool = False  # on disk, one tensor holds a layer's queries, keys and values
    renamed: bool = False  # transformers renames its layers' tensors as it loads them
    opengvlab: bool = False  # its config and its tensors have the names of OpenGVLab's own code
    moonshot: bool = False  # its tower's config may have the names of Moonshot's own code
    zero_centred: bool = False  # its norms are so in transformers too
    fused_experts: bool = False  # on disk, one tensor holds all of a layer's experts
    experts_by_input: bool = False  # and that tensor may hold each as [inputs, outputs]
    takes_video: bool = False
    mrope_sections: tuple[int, ...] = ()  # M-RoPE's usual frequencies for time, rows and columns, if it has M-RoPE
    interleaved_mrope: bool = False  # M-RoPE gives the frequencies to the three axes in turn
    averages_streams: bool = False  # its hyper-connections end in a mean, and only Megatron's MTP layers have any
    unlike_mtp: bool = False  # its MTP layer is not transformers' last layer inside the usual norms and projection
    clamped: bool = False  # its MLP clamps its activations, whether or not the config names a limit


_QWEN3_VL = ModelType(TowerKind.JOINED, takes_video=True, mrope_sections=(24, 20, 20), interleaved_mrope=True)
_QWEN3_5 = _QWEN3_VL._replace(mrope_sections=(11, 11, 10), zero_centred=True)
_LING_2 = ModelType(
    runs_as="sarvam_moe",
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 128,
        "rope_theta": 600000.0,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 1.0,
    },
    fused_qkv=True,
)
MODEL_TYPES = {
    "bailing_hybrid": ModelType(own_classes=("BailingMoeV2_5",)),
    "bailing_moe": _LING_2._replace(own_classes=("BailingMoeFor", "BailingMoeModel")),
    "bailing_moe_v2": _LING_2,
    "deepseek_v4": ModelType(renamed=True),
    "ernie4_5_moe": ModelType(renamed=True),
    "exaone_moe": ModelType(renamed=True, unlike_mtp=True),
    "gemma4": ModelType(TowerKind.IDLE),
    "glm4v_moe": ModelType(TowerKind.JOINED, takes_video=True, mrope_sections=(8, 12, 12)),
    "glm5_next": ModelType(TowerKind.JOINED, takes_video=True, renamed=True, averages_streams=True),
    "gpt_oss": ModelType(fused_experts=True, clamped=True),
    "granitemoe": ModelType(fused_experts=True),
    "hy_v3": ModelType(renamed=True),
    "inkling2": ModelType(TowerKind.IDLE, renamed=True),
    "intern_vit_6b": ModelType(TowerKind.ALONE, opengvlab=True),
    "internvl": ModelType(TowerKind.LLAVA),
    "internvl_chat": ModelType(TowerKind.LLAVA, opengvlab=True),
    "internvl_vision": ModelType(TowerKind.ALONE),
    "kimi_k2": ModelType(runs_as="deepseek_v3"),
    "kimi_k25": ModelType(TowerKind.JOINED, takes_video=True, moonshot=True),
    "llama4": ModelType(TowerKind.JOINED),
    "mimo_v2_flash": ModelType(renamed=True, unlike_mtp=True),
    "mimo_v2": ModelType(own_classes=("MiMoV2",)),
    "minimax_m3_vl": ModelType(TowerKind.IDLE, renamed=True),
    "muse_spark": ModelType(TowerKind.IDLE),
    "nemotron_h": ModelType(renamed=True),
    "param2moe": ModelType(renamed=True, fused_qkv=True),
    "qwen2_5_vl": ModelType(TowerKind.JOINED, takes_video=True, mrope_sections=(16, 24, 24)),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": ModelType(zero_centred=True),
    "qwen3_5_text": ModelType(zero_centred=True),
    "qwen3_next": ModelType(zero_centred=True),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL._replace(fused_experts=True, experts_by_input=True),
    "qwen4_exp": ModelType(TowerKind.IDLE, unlike_mtp=True),
    "qwen4_moe": ModelType(TowerKind.IDLE, unlike_mtp=True),
    "sarvam_moe": ModelType(renamed=True, fused_qkv=True),
    "step3p5": ModelType(own_classes=("Step3p5",)),
    "step3p7": ModelType(TowerKind.IDLE, renamed=True, unlike_mtp=True),
}

_LANGUAGE_PARTS = ("text_config", "llm_config")
# OpenGVLab's fields: transformers' name for each, and OpenGVLab's default, which is not transformers'.
_TOWER_FIELDS = {
    "qkv_bias": ("attention_bias", False),
    "qk_normalization": ("use_qk_norm", True),
    "norm_type": ("norm_type", "rms_norm"),
    "hidden_act": ("hidden_act", "gelu"),
    "hidden_size": ("hidden_size", 3200),
    "intermediate_size": ("intermediate_size", 12800),
    "num_attention_heads": ("num_attention_heads", 25),
    "num_hidden_layers": ("num_hidden_layers", 48),
    "num_channels": ("num_channels", 3),
    "image_size": ("image_size", 224),
    "patch_size": ("patch_size", 14),
    "layer_norm_eps": ("layer_norm_eps", 1e-6),
}
# Moonshot's fields, and transformers' name for each.
_MOONVIT_FIELDS = {
    "vt_hidden_size": "hidden_size",
    "vt_intermediate_size": "intermediate_size",
    "vt_num_attention_heads": "num_attention_heads",
    "vt_num_hidden_layers": "num_hidden_layers",
    "init_pos_emb_height": "pos_emb_height",
    "init_pos_emb_width": "pos_emb_width",
    "init_pos_emb_time": "pos_emb_time",
}
_MOONVIT_PROJECTOR_FIELDS = {
    "vt_hidden_size": "projection_hidden_size",
    "projector_ln_eps": "projection_layer_norm_eps",
}


def model_type(config: Config) -> ModelType:
    return MODEL_TYPES.get(str(config.get("model_type")), ModelType())


def own_class(config: Config) -> str | None:
    """The model's class, if transformers would take its config for another model's."""
    names = map(str, config.get("architectures") or ())
    return next((name for name in names if name.startswith(model_type(config).own_classes)), None)


def is_tower(config: Config) -> bool:
    """Whether the model is a vision tower with no language model."""
    return model_type(config).tower is TowerKind.ALONE


def has_tower(config: Config) -> bool:
    """Whether the model has a vision tower that the check runs."""
    return model_type(config).tower not in (TowerKind.NONE, TowerKind.IDLE)


def has_idle_tower(config: Config) -> bool:
    return model_type(config).tower is TowerKind.IDLE


def is_classifier(config: Config) -> bool:
    return scores_tokens(config) or _is_class(config, "ForSequenceClassification")


def scores_tokens(config: Config) -> bool:
    return _is_class(config, "ForTokenClassification")


def has_head_bias(config: Config) -> bool:
    return scores_tokens(config) and bool(config.get("token_classification_bias", True))


def _is_class(config: Config, ending: str) -> bool:
    return any(str(name).endswith(ending) for name in config.get("architectures") or ())


def labels(config: Config) -> int:
    return len(config.get("id2label") or ()) or int(config.get("num_labels", 2))


def language(config: Config) -> Config:
    """The language model's fields. Qwen2.5-VL's first releases keep them at the top."""
    part = _language_part(config)
    return config[part] if part else config


def with_language(config: Config, changes: Config) -> Config:
    """The config with these fields of its language model changed."""
    if part := _language_part(config):
        return {**config, part: {**config[part], **changes}}
    return {**config, **changes}


def _language_part(config: Config) -> str | None:
    return next((part for part in _LANGUAGE_PARTS if config.get(part)), None)


def without(config: Config, dotted: str) -> Config:
    """The config without this key, at its top or in its language model."""
    key, _, rest = dotted.partition(".")
    kept = dict(config)
    if not rest:
        kept.pop(key, None)
    elif isinstance(config.get(key), Mapping):
        kept[key] = without(config[key], rest)
    for part in _LANGUAGE_PARTS:
        if config.get(part) and part != key:
            kept[part] = without(config[part], dotted)
    return kept


def language_prefix(config: Config) -> str:
    """What Megatron puts before the language model's keys."""
    return "" if model_type(config).tower is TowerKind.NONE else "language_model."


def native(config: Config) -> Config:
    """A config written for its maker's own code, restated for transformers' classes. Any other is returned as it is."""
    if model_type(config).moonshot:
        return _native_kimi(config)
    if defaults := model_type(config).defaults:
        return {**defaults, **config}
    if not model_type(config).opengvlab:
        return config
    if is_tower(config):
        return _native_tower(config)
    text = {name: value for name, value in config["llm_config"].items() if name != "auto_map"}
    return {
        "model_type": "internvl",
        "vision_config": _native_tower(config["vision_config"]),
        "text_config": text,
        "downsample_ratio": config.get("downsample_ratio", 0.5),
        "vision_feature_layer": config.get("select_layer", -1),
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }


def _native_kimi(config: Config) -> Config:
    """Where a config has a field under both names, transformers' holds."""
    given = config.get("vision_config") or {}
    tower = {native_name: given[name] for name, native_name in _MOONVIT_FIELDS.items() if name in given}
    projector = {native_name: given[name] for name, native_name in _MOONVIT_PROJECTOR_FIELDS.items() if name in given}
    return {**projector, **config, "vision_config": {**tower, **given}}


def _native_tower(config: Config) -> Config:
    tower = {"model_type": "internvl_vision"}
    for name, (native_name, default) in _TOWER_FIELDS.items():
        tower[native_name] = config.get(name, default)
    return tower
