"""Refuse what the forward check cannot run, from headers alone, so that a conversion can ask before it writes."""

from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.adapters.read import read_adapter
from reshard.forward.request import Side

# What Megatron's InternViT and LLaVA models compute, whatever the config says.
_TOWER = {"hidden_act": "gelu", "use_mean_pooling": True, "use_absolute_position_embeddings": True, "num_channels": 3}
_JOIN = {"projector_hidden_act": "gelu", "vision_feature_select_strategy": "default", "downsample_ratio": 0.5}


def require_checkable(side: Side, other_format: str, prompt: str | None) -> None:
    config, formats = side.config, {side.format, other_format}
    if "nanotron" in formats and (configs.has_tower(config) or configs.is_classifier(config)):
        raise InputError("The forward check runs nanotron's language models only. Use --verify bytes.")
    if configs.has_tower(config) and configs.is_classifier(config):
        raise InputError("The forward check runs no classifier with a vision tower. Use --verify bytes.")
    if configs.is_tower(config) and prompt is not None:
        raise InputError("A vision tower reads no text, and is checked on a seeded random image. Leave --prompt out.")
    if config.get("model_type") in (*configs.TOWERS, *configs.LLAVA) and formats != {"hf"}:
        _require_megatron_alike(config)
    if side.adapter:
        read_adapter(side)


def _require_megatron_alike(config: configs.Config) -> None:
    whole = configs.native(config)
    tower = whole.get("vision_config") or whole
    settings = [(name, tower.get(name, value), value) for name, value in _TOWER.items()]
    if not configs.is_tower(config):
        settings += [(name, whole.get(name, value), value) for name, value in _JOIN.items()]
        settings.append(("ps_version", config.get("ps_version", "v2"), "v2"))
        if (layer := whole.get("vision_feature_layer", -1)) != tower.get("num_hidden_layers"):
            settings.append(("select_layer" if "select_layer" in config else "vision_feature_layer", layer, -1))
    for name, value, only in settings:
        if value != only:
            raise InputError(
                f"The config sets {name} to {value!r}, and Megatron's vision model computes {only!r} only, so the "
                "forward check cannot compare the two. Use --verify bytes."
            )
