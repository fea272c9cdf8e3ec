"""The transformers config that computes what nanotron would from model_config.json."""

import json
from typing import Any

from reshard.errors import InputError
from reshard.forward.request import Side

FILE = "model_config.json"
_SHARED = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
_EVERY_LAYER = [-1]
_DEFAULTS = {"hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}


def read_config(side: Side, ids_in_use: int) -> tuple[dict[str, Any], bool]:
    """The side's config for transformers, and whether its RoPE is interleaved.

    Of the Hugging Face config, only the unpadded vocabulary is believed.
    """
    try:
        saved = json.loads(side.store.get(FILE) or b"")
        rows = max(side.config["vocab_size"], min(ids_in_use, saved.get("vocab_size", 0)))
        config = _translate(saved) | {"vocab_size": rows}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{side.store.name(FILE)} is missing or damaged. Copy the checkpoint again.") from error
    if side.rope_interleaved is not None:
        return config, side.rope_interleaved
    return config, bool(saved.get("rope_interleaved", True))


def _translate(saved: dict[str, Any]) -> dict[str, Any]:
    config = {key: saved[key] for key in _SHARED} | {key: saved.get(key, value) for key, value in _DEFAULTS.items()}
    config["num_key_value_heads"] = saved.get("num_key_value_heads") or saved["num_attention_heads"]
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": float(saved.get("rope_theta", 10000))}
    if not saved.get("is_qwen2_config"):
        return config | {"model_type": "llama"}
    if factor := saved.get("rope_seq_len_interpolation_factor"):
        config["rope_parameters"] |= {"rope_type": "linear", "factor": float(factor)}
    bias = bool(saved.get("attention_bias"))
    moe = saved.get("moe_config")
    layers = saved["num_hidden_layers"]
    window = saved.get("sliding_window_size")
    config["sliding_window"] = window
    moe_layers = moe.get("layers", _EVERY_LAYER) if moe else []
    if not bias and not moe_layers:
        return config | {"model_type": "mistral"}
    config["use_sliding_window"] = bool(window)
    config["layer_types"] = ["sliding_attention" if window else "full_attention"] * layers
    if not moe or not moe_layers:
        return config | {"model_type": "qwen2"}
    return config | {
        "model_type": "qwen2_moe",
        "qkv_bias": bias,
        "num_experts": moe["num_experts"],
        "num_experts_per_tok": moe["top_k"],
        "moe_intermediate_size": moe["moe_intermediate_size"],
        "shared_expert_intermediate_size": moe["shared_expert_intermediate_size"],
        "norm_topk_prob": False,
        "mlp_only_layers": [] if moe_layers == _EVERY_LAYER else [i for i in range(layers) if i not in moe_layers],
    }
