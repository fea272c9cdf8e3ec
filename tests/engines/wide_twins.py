"""Tiny random models whose widths the engines accept under every quantisation.

The other tests' widths, such as 24 and 88, do not divide into the engines' blocks.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.engines import mtp_layers
from tests.support import peers, tiny, tiny_vision, weights

WIDTHS = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 256,
    "intermediate_size_mlp": 256,
    "moe_intermediate_size": 128,
    "moe_latent_size": 128,
    "shared_expert_intermediate_size": 128,
    "moe_shared_expert_intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "global_head_dim": 64,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "qk_head_dim": 128,
    "v_head_dim": 64,
    "index_head_dim": 128,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "ssm_state_size": 64,
    "n_groups": 2,
    # transformers has no MTP layers, so it cannot make their weights.
    "num_nextn_predict_layers": 0,
    "mtp_num_hidden_layers": 0,
}
# The releases have these keys, which the engines read and transformers does not write.
_SIGMOID_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
PUBLISHED = {
    "deepseek_v2": {"scoring_func": "softmax", "moe_layer_freq": 1, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _SIGMOID_ROUTER,
    "deepseek_v32": _SIGMOID_ROUTER,
    "glm4_moe_lite": _SIGMOID_ROUTER,
    "glm_moe_dsa": _SIGMOID_ROUTER,
    "hy_v3": {"expert_hidden_dim": 128, "route_norm": True, "qk_norm": True, "first_k_dense_replace": 1},
    "qwen3_vl_moe": {"norm_topk_prob": True},
}
FRONTIER = {name.partition("_")[2]: name for name in peers.TWINS}


def _narrow_config(family: str) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        if family in tiny.FAMILIES:
            return weights.config(tiny.save(Path(scratch), family))
        if family in tiny_vision.FAMILIES:
            return weights.config(tiny_vision.save(Path(scratch), family))
        if family == "qwen3_5_text":
            return _narrow_config("qwen3_5")["text_config"] | {"tie_word_embeddings": False}
        return weights.config(peers.unpack(FRONTIER[family], Path(scratch)) / "hf")


def widened(config: dict) -> dict:
    text = config.get("text_config", config)
    narrow_head = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    text.update({key: width for key, width in WIDTHS.items() if text.get(key)})
    if "kv_lora_rank" in text:
        text["num_key_value_heads"] = text["num_attention_heads"]
    rope = text.get("rope_parameters") or {}
    if "mrope_section" in rope:
        sections = [size * WIDTHS["head_dim"] // narrow_head for size in rope["mrope_section"]]
        sections[0] += sum(rope["mrope_section"]) * WIDTHS["head_dim"] // narrow_head - sum(sections)
        rope["mrope_section"] = sections
    for tower in ("vision_config", "audio_config"):
        if "out_hidden_size" in (config.get(tower) or {}):
            config[tower]["out_hidden_size"] = WIDTHS["hidden_size"]
    if config["model_type"] in ("qwen3_5", "qwen3_5_moe"):  # as in the releases; SGLang's default is Qwen3-VL's
        config["vision_config"]["deepstack_visual_indexes"] = []
    return config


def save_random(folder: Path, config: dict) -> Path:
    """Write a model of this config in bf16, with transformers' own writer."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    auto = transformers.AutoModelForCausalLM
    if "vision_config" in config:
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32)
    for tensor in model.state_dict().values():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1:
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        else:  # a norm's weight stays near its first value, which is 0 or 1
            tensor.add_(torch.randn_like(tensor) * 0.1)
    model.bfloat16().save_pretrained(folder)
    return folder


def save(folder: Path, family: str, **changes: object) -> Path:
    """Write the wide twin of a family. The changes are to its language model's config."""
    config = widened(_narrow_config(family))
    text = config.get("text_config", config)
    text.update(PUBLISHED.get(family, {}))
    text.update(changes)
    save_random(folder, config)
    if text.get("num_nextn_predict_layers") or text.get("mtp_num_hidden_layers"):
        weights.edit(folder, lambda tensors: tensors.update(mtp_layers.made_from(tensors, family)))
    return folder
