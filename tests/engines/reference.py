"""transformers' logits, which the engines are held to."""

import hashlib
import json
from pathlib import Path

import torch
import transformers
from compressed_tensors.quantization import disable_quantization

PROMPT = [5 + 37 * position % 245 for position in range(16)]
_LOGITS: dict[str, torch.Tensor] = {}


def read_config(folder: Path) -> dict:
    return json.loads((folder / "config.json").read_text())


def fingerprint(folder: Path) -> str:
    """The same for two folders only if their settings and weights are the same bytes."""
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*.json"), *folder.glob("*.safetensors")]):
        digest.update(path.name.encode())
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def load(folder: Path) -> tuple[torch.nn.Module, dict]:
    """transformers' model in fp32, and its report of the keys that it missed or did not expect."""
    config = read_config(folder)
    auto = transformers.AutoModelForCausalLM
    if config.get("architectures", [""])[0].endswith("ForSequenceClassification"):
        auto = transformers.AutoModelForSequenceClassification
    elif "vision_config" in config:
        auto = transformers.AutoModelForImageTextToText
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True)


def decompress(model: torch.nn.Module) -> None:
    """Have compressed-tensors decode the weights, as its first forward would, and leave the activations plain."""
    model.hf_quantizer.compressor.decompress_model(model)
    model.apply(disable_quantization)


@torch.no_grad()
def forward(model: torch.nn.Module) -> torch.Tensor:
    return model(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0].float()


def logits(folder: Path) -> torch.Tensor:
    key = f"{fingerprint(folder)} {PROMPT}"
    if key not in _LOGITS:
        model, report = load(folder)
        assert not report["missing_keys"], f"transformers fills {report['missing_keys']} of the reference at random"
        model.set_experts_implementation("eager")  # the grouped product refuses some tiny widths
        _LOGITS[key] = forward(model)
    return _LOGITS[key]


def error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    if found.shape != wanted.shape:
        return float("inf")
    return float((found - wanted).norm() / wanted.norm())
