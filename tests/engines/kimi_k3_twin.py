"""A twin of Kimi K3 with widths that the engines accept. transformers lacks it, so the keys are NeMo Automodel's."""

import shutil
import tempfile
from pathlib import Path

import torch

from tests.engines.wide_twins import WIDTHS
from tests.support import peers, weights

# What each size of the narrow twin's language model becomes.
_WIDER = {268: 320, 24: 256, 56: 256, 36: 256, 18: 128, 16: 128, 22: 128, 12: 128, 20: 192, 72: 512, 96: 512}
_WIDER |= {5: 128, 30: 768}  # of the delta attention's six heads


def _widen(tensors: dict) -> None:
    torch.manual_seed(0)
    for key, tensor in tensors.items():
        wider = _WIDER if key.startswith("language_model.") else {24: 256}
        shape = [wider.get(size, size) for size in tensor.shape]
        if shape != list(tensor.shape):
            tensors[key] = (torch.randn(shape) * shape[-1] ** -0.5).to(tensor.dtype)


def save(folder: Path) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(peers.unpack("remote/bridge_kimi_k3", Path(scratch)) / "hf", folder)
    config = weights.config(folder)
    text = config["text_config"]
    text.update({key: width for key, width in WIDTHS.items() if text.get(key)})
    text.update(num_key_value_heads=text["num_attention_heads"], routed_expert_hidden_size=128)
    text["linear_attn_config"]["head_dim"] = 128
    config["vision_config"]["text_hidden_size"] = text["hidden_size"]
    return weights.edit_config(weights.edit(folder, _widen), **config)
