"""The settings of PEFT under which an adapter is a plain sum, W + scale * B A, on a base that it left alone.

This is an allow list: any other key that is set, and any other value, is refused.
"""

from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.adapter import refuse_variant, require_alpha
from reshard.containers.unpickle import fields
from reshard.errors import InputError

# The merge follows these.
HEEDED = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "target_parameters")
# These only choose what is trained, which the saved keys show, or say how it was trained, or where it came from.
WITHOUT_EFFECT = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
    *("inference_mode", "lora_dropout", "runtime_config"),
    # Each counts only under an init_lora_weights or a switch that is judged itself.
    *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
    *("megatron_core", "qalora_group_size"),
)
# What ms-swift, Unsloth and PEFT before 0.3 add, to no effect on the result.
_OF_OTHER_TOOLS = ("lora_dtype", "lorap_lr_ratio", "lorap_emb_lr", "unsloth_training_method", "merge_weights")
ALLOWED_VALUES: Mapping[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_CLS", "TOKEN_CLS", "FEATURE_EXTRACTION", "SEQ_2_SEQ_LM", "QUESTION_ANS"),
    "bias": (None, "none", "all", "lora_only"),
    "use_rslora": (None, False, True),
    "ensure_weight_tying": (None, False, True),
    # The others, such as PiSSA, take their first factors out of the base.
    "init_lora_weights": (None, False, True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "aLoRA",
    "arrow_config": "Arrow",
    "use_bdlora": "block-diagonal LoRA",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "Megatron's parallel layers",
    "layer_replication": "repeated layers",
    "trainable_token_indices": "trainable tokens",
    "lora_bias": "a bias on B",
    "fan_in_fan_out": "transposed layers",
}
_INITIALISATIONS = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "corda": "CorDA",
    "astra": "Astra",
    "loftq": "LoftQ",
    "lora_ga": "LoRA-GA",
}


def require_plain_lora(config: Mapping[str, Any], where: str) -> None:
    """`where` is the file that holds these settings."""
    for key, allowed in ALLOWED_VALUES.items():
        if config.get(key) not in allowed:
            raise refuse_variant(_described(key, config.get(key)), where)
    for key, value in config.items():
        if key in (*HEEDED, *WITHOUT_EFFECT, *_OF_OTHER_TOOLS, *ALLOWED_VALUES) or _is_off(value):
            continue
        if key in VARIANTS:
            raise refuse_variant(f"{VARIANTS[key]} ({key})", where)
        raise InputError(
            f"{where} sets {key[:80]!r}, which reshard does not know, so it may be no plain LoRA. Merge it with the "
            "tool that trained it, and convert the result. If that key changes nothing in the model, remove it."
        )
    targets = config.get("target_parameters")
    if not isinstance(targets, list | None):
        raise InputError(f"{where} has target_parameters {targets!r:.80}, which is no list of names. Restore it.")
    if "lora_alpha" in config:
        require_alpha(config["lora_alpha"], "lora_alpha", where)
    for pattern, alpha in fields(config.get("alpha_pattern")).items():
        require_alpha(alpha, f"alpha_pattern[{pattern[:80]!r}]", where)


def _is_off(value: object) -> bool:
    """PEFT saves the field of every variant, in use or not. An empty dict is one with its default settings."""
    return value is None or value is False or value == []


def _described(key: str, value: object) -> str:
    setting = f"{key}={value!r:.80}"
    for start, title in _INITIALISATIONS.items():
        if key == "init_lora_weights" and str(value).lower().startswith(start):
            return f"{title} ({setting})"
    return setting
