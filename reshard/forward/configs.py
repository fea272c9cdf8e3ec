"""What kind of model a config describes, and where its parts are. Needs no torch."""

from collections.abc import Mapping
from typing import Any

Config = Mapping[str, Any]

TOWERS = ("internvl_vision", "intern_vit_6b")
LLAVA = ("internvl", "internvl_chat")
WHOLE_TOWER = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")  # Megatron keeps transformers' own tower for these
IDLE_TOWER = ("qwen3_5", "qwen3_5_moe", "kimi_k25", "glm5_next", "llama4")  # only their language models are run
RENAMED = ("deepseek_v4", "glm5_next", "hy_v3", "nemotron_h")  # transformers renames their layers' tensors as it loads
ZERO_CENTRED = ("qwen3_next", "qwen3_5")  # the starts of the types whose norms are so in transformers too
OPENGVLAB = ("intern_vit_6b", "internvl_chat")
_LANGUAGE_PARTS = ("text_config", "llm_config")
LLAMA3_IN_MEGATRON = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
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


def is_tower(config: Config) -> bool:
    """A vision tower with no language model."""
    return config.get("model_type") in TOWERS


def has_tower(config: Config) -> bool:
    return config.get("model_type") in (*TOWERS, *LLAVA, *WHOLE_TOWER)


def has_idle_tower(config: Config) -> bool:
    return config.get("model_type") in IDLE_TOWER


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
    return config.get("text_config") or config.get("llm_config") or config


def with_language(config: Config, changes: Config) -> Config:
    """The config with these fields of its language model changed."""
    for part in _LANGUAGE_PARTS:
        if config.get(part):
            return {**config, part: {**config[part], **changes}}
    return {**config, **changes}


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
    return "language_model." * (has_tower(config) or has_idle_tower(config))


def native(config: Config) -> Config:
    """A config written for OpenGVLab's own code, restated for transformers' classes. Any other is returned as it is."""
    if config.get("model_type") == "intern_vit_6b":
        return _native_tower(config)
    if config.get("model_type") != "internvl_chat":
        return config
    text = {name: value for name, value in config["llm_config"].items() if name != "auto_map"}
    return {
        "model_type": "internvl",
        "vision_config": _native_tower(config["vision_config"]),
        "text_config": text,
        "downsample_ratio": config.get("downsample_ratio", 0.5),
        "vision_feature_layer": config.get("select_layer", -1),
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }


def _native_tower(config: Config) -> Config:
    fields = {ours: config.get(theirs, default) for theirs, (ours, default) in _TOWER_FIELDS.items()}
    return {"model_type": "internvl_vision", **fields}
