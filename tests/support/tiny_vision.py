"""Tiny transformers models with a vision tower, with weights lively enough to show a wrong mapping."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

INTERN = {"intermediate_size": 64, "num_hidden_layers": 2, "image_size": 16, "patch_size": 4}
INTERN_6B = {**INTERN, "hidden_size": 100, "num_attention_heads": 25, "norm_type": "rms_norm", "use_qk_norm": True}
INTERN_300M = {
    **INTERN,
    "hidden_size": 48,
    "num_attention_heads": 8,
    "norm_type": "layer_norm",
    "use_qk_norm": False,
    "attention_bias": True,
}
TEXT = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN = {"image_token_id": 290, "video_token_id": 291, "vision_start_token_id": 292, "vision_end_token_id": 293}
QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "num_heads": 4, "patch_size": 4}
QWEN3_TOWER = {**QWEN_TOWER, "out_hidden_size": 96, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
QWEN3_TEXT = {
    **TEXT,
    "num_hidden_layers": 4,
    "head_dim": 16,
    "rope_parameters": {**TEXT["rope_parameters"], "mrope_section": [4, 2, 2], "mrope_interleaved": True},
}
FAMILIES = {
    "internvl_vision": INTERN_6B,
    "internvl": {
        "vision_config": INTERN_6B,
        "text_config": {**TEXT, "model_type": "qwen2"},
        "image_token_id": 290,
        "image_seq_length": 4,
    },
    "qwen2_5_vl": {
        **QWEN,
        "vision_config": {**QWEN_TOWER, "out_hidden_size": 96, "window_size": 16, "fullatt_block_indexes": [1]},
        "text_config": {**TEXT, "rope_parameters": {**TEXT["rope_parameters"], "mrope_section": [2, 2, 2]}},
    },
    "qwen3_vl": {**QWEN, "vision_config": QWEN3_TOWER, "text_config": QWEN3_TEXT},
    "qwen3_vl_moe": {
        **QWEN,
        "vision_config": QWEN3_TOWER,
        "text_config": {**QWEN3_TEXT, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
    },
}
OPENGVLAB_NAMES = {
    r"^vision_tower\.": "vision_model.",
    r"^multi_modal_projector\.layer_norm": "mlp1.0",
    r"^multi_modal_projector\.linear_1": "mlp1.1",
    r"^multi_modal_projector\.linear_2": "mlp1.3",
    r"cls_token": "class_embedding",
    r"position_embeddings": "position_embedding",
    r"patch_embeddings\.projection": "patch_embedding",
    r"encoder\.layer\.": "encoder.layers.",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"lambda_": "ls",
    r"\.attention\.projection_layer": ".attn.proj",
    r"\.attention\.": ".attn.",
}


def build(family, seed=0, **changes):
    """An fp32 model whose values are exact in bf16. A change to `text_config` or `vision_config` is merged into it."""
    fields = json.loads(json.dumps(FAMILIES[family]))
    for name, value in changes.items():
        fields[name] = {**fields[name], **value} if name.endswith("_config") else value
    alone = "text_config" not in fields
    if not alone:
        fields["text_config"]["tie_word_embeddings"] = fields.setdefault("tie_word_embeddings", False)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **fields)
    auto = transformers.AutoModel if alone else transformers.AutoModelForImageTextToText
    model = auto.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if ("norm" in name or "lambda" in name or "ln_q" in name) and not name.endswith("bias"):
            tensor.uniform_(0.5, 1.5)
        else:
            fan_in = tensor[0].numel() if tensor.ndim > 3 else tensor.shape[-1]
            tensor.normal_(0, 0.5 if tensor.ndim == 1 else fan_in**-0.5)
        tensor.copy_(tensor.bfloat16())
    return model.eval()


def save(path, family, seed=0, save_options=None, **changes):
    """Write the model in bf16 with transformers' own writer, and return the path."""
    build(family, seed, **changes).bfloat16().save_pretrained(path, **(save_options or {}))
    processor = {"do_normalize": True, "image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.2, 0.2]}
    (path / "preprocessor_config.json").write_text(json.dumps(processor))
    return path


def save_opengvlab(path, native):
    """Write the twin of a saved `internvl_vision` or `internvl`, with OpenGVLab's names and config."""
    shutil.copytree(native, path)
    tensors = {}
    for name, tensor in load_file(native / "model.safetensors").items():
        for pattern, replacement in OPENGVLAB_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    for name in [name for name in tensors if ".attn.q_proj." in name]:
        parts = [tensors.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        tensors[name.replace("q_proj", "qkv")] = torch.cat(parts)
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    config = json.loads((native / "config.json").read_text())
    twin = _opengvlab_chat(config) if "text_config" in config else _opengvlab_tower(config)
    (path / "config.json").write_text(json.dumps({**twin, "torch_dtype": "bfloat16"}, indent=2))
    return path


def _opengvlab_tower(config):
    same = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_channels")
    return {
        **{name: config[name] for name in (*same, "hidden_act", "layer_norm_eps", "norm_type")},
        "architectures": ["InternVisionModel"],
        "model_type": "intern_vit_6b",
        "image_size": config["image_size"][0],
        "patch_size": config["patch_size"][0],
        "qk_normalization": config["use_qk_norm"],
        "qkv_bias": config["attention_bias"],
    }


def _opengvlab_chat(config):
    text = config["text_config"]
    causal = type(transformers.AutoConfig.for_model(text["model_type"])).__name__.replace("Config", "ForCausalLM")
    return {
        "architectures": ["InternVLChatModel"],
        "model_type": "internvl_chat",
        "downsample_ratio": config["downsample_ratio"],
        "force_image_size": config["vision_config"]["image_size"][0],
        "ps_version": "v2",
        "select_layer": -1,
        "llm_config": {**text, "architectures": [causal]},
        "vision_config": _opengvlab_tower(config["vision_config"]),
    }
