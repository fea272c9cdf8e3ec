"""A tiny checkpoint in block FP8, and its exact values."""

import json

import torch

from tests.support import tiny, weights

FP8 = torch.float8_e4m3fn


def spread(scales, block, shape):
    return scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def fp8_release(folder, block, family="deepseek_v3", **changes):
    """Random codes and a different scale in each block, with the scales in a file of their own. Returns fp32 values."""
    tiny.save(folder, family, **changes)
    tensors = {key: value.clone() for key, value in weights.load(folder).items()}
    scales, exact = {}, dict(tensors)
    for key, value in tensors.items():
        if "_proj" in key:
            tensors[key] = (torch.randn(value.shape) * 100).clamp(-448, 448).to(FP8)
            grid = [-(-size // step) for size, step in zip(value.shape, block, strict=True)]
            scales[f"{key}_scale_inv"] = torch.rand(grid) / 100 + 1e-4
            exact[key] = tensors[key].float() * spread(scales[f"{key}_scale_inv"], block, value.shape)
    weight_map = {}
    for name, held in {"a.safetensors": tensors, "b.safetensors": scales}.items():
        weights.save(folder, held)
        (folder / "model.safetensors").rename(folder / name)
        weight_map |= dict.fromkeys(held, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    weights.edit_config(folder, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block})
    return exact
