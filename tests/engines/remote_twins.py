"""Twins of Step and MiMo-V2.5, with the peers' keys and configs, at widths that the engines accept."""

import shutil
import tempfile
from pathlib import Path

import torch

from tests.support import golden, weights

SAVES = {
    "step3p5": "frontier/remote/bridge_step3p5",
    "step3p7": "frontier/bridge_step3p7",
    "mimo_v2": "frontier/remote/swift_mimo_v2_text",
}
# What each size of a narrow twin's language model becomes.
_WIDER = {268: 320, 24: 256, 48: 512, 56: 256, 20: 128, 28: 128, 16: 64, 32: 128, 64: 256, 96: 384}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "share_expert_dim", "head_dim")


def _widen(tensors: dict) -> None:
    torch.manual_seed(0)
    for key, tensor in tensors.items():
        if key.startswith("vision_model."):
            continue
        wider = {24: 256} if key.startswith("vit_") else _WIDER
        shape = [wider.get(size, size) for size in tensor.shape]
        if len(shape) > 1:
            tensors[key] = (torch.randn(shape) * shape[-1] ** -0.5).to(tensor.dtype)
        else:
            tensors[key] = tensor[torch.randint(len(tensor), shape)] if shape != [len(tensor)] else tensor


def save(folder: Path, row: str) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(golden.unpack(SAVES[row], Path(scratch)) / "hf", folder)
    config = weights.config(folder)
    text = config.get("text_config", config)
    text.update({key: _WIDER.get(text[key], text[key]) for key in _SIZES if key in text})
    if "attention_other_setting" in text:
        text["attention_other_setting"].update(head_dim=64, true_head_dim=64)
        text["swiglu_limits"] = [0.0] * len(text["layer_types"])  # vLLM has no CPU kernel for clamped experts
    # The engines differ by a token on what these mean, so the window is longer than the prompt.
    text.update({key: 128 for key in ("sliding_window", "sliding_window_size", "attention_chunk_size") if key in text})
    return weights.edit_config(weights.edit(folder, _widen), **config)


def as_step3p7(folder: Path, scratch: Path) -> Path:
    """A Step-3.5 inside Step-3.7, which transformers has. Text does not pass through the tower."""
    whole = save(scratch, "step3p7")
    tower = {key: value for key, value in weights.load(whole).items() if key.startswith("vi")}
    language = weights.load(folder)
    weights.edit(whole, lambda tensors: (tensors.clear(), tensors.update(tower | language)))
    return weights.edit_config(whole, text_config=weights.config(folder))


def as_mimo_v2_flash(folder: Path, scratch: Path) -> Path:
    """A MiMo-V2.5 under the type and the keys of MiMo-V2-Flash, which transformers has."""
    config = weights.config(folder)
    rope = {"rope_type": "default", "partial_rotary_factor": config["partial_rotary_factor"]}
    return weights.edit_config(
        shutil.copytree(folder, scratch),
        model_type="mimo_v2_flash",
        rms_norm_eps=config["layernorm_epsilon"],
        routed_scaling_factor=1.0,
        layer_types=["sliding_attention" if mark else "full_attention" for mark in config["hybrid_layer_pattern"]],
        mlp_layer_types=["sparse" if mark else "dense" for mark in config["moe_layer_freq"]],
        rope_scaling=...,
        rope_parameters={
            "full_attention": rope | {"rope_theta": config["rope_theta"]},
            "sliding_attention": rope | {"rope_theta": config["swa_rope_theta"]},
        },
    )


FOR_TRANSFORMERS = {"step3p5": as_step3p7, "mimo_v2": as_mimo_v2_flash}
