"""Read and compare checkpoints with the real libraries, never with reshard."""

import json
import pickle
import types
from pathlib import Path

import safetensors.torch
import torch


def load(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    assert files, f"no safetensors in {folder}"
    return {key: value for path in files for key, value in safetensors.torch.load_file(path).items()}


def save(folder, tensors):
    tensors = {key: value.contiguous().clone() for key, value in tensors.items()}
    safetensors.torch.save_file(tensors, Path(folder) / "model.safetensors", {"format": "pt"})


def edit(folder, change):
    """Rewrite a one-file checkpoint after `change` has altered its dict of tensors."""
    tensors = {key: value.clone() for key, value in load(folder).items()}
    change(tensors)
    save(folder, tensors)
    return folder


def config(folder, name="config.json"):
    return json.loads((Path(folder) / name).read_text())


def edit_config(folder, name="config.json", **changes):
    """A value of ... removes the key."""
    merged = {key: value for key, value in (config(folder, name) | changes).items() if value is not ...}
    (Path(folder) / name).write_text(json.dumps(merged))
    return folder


def same_bits(a, b):
    flat = [tensor.contiguous().reshape(-1).view(torch.uint8) for tensor in (a, b)]
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*flat)


def assert_same(found, wanted):
    """Bit for bit. Each side is a folder or a dict of tensors."""
    found, wanted = (side if isinstance(side, dict) else load(side) for side in (found, wanted))
    assert found.keys() == wanted.keys()
    assert [key for key in wanted if not same_bits(found[key], wanted[key])] == []


def rank_files(run):
    return {path.parent.name: path for path in sorted(Path(run).glob("*/mp_rank_*/model_optim_rng.pt"))}


class _WithoutMegatron(pickle.Unpickler):
    """The args of newer releases name enums that the installed one lacks."""

    def find_class(self, module, name):
        return repr if module.startswith("megatron") else super().find_class(module, name)


def load_rank(path):
    lenient = types.SimpleNamespace(__name__="pickle", Unpickler=_WithoutMegatron, load=pickle.load)
    return torch.load(path, weights_only=False, pickle_module=lenient)


def edit_rank(path, change):
    state = load_rank(path)
    change(state)
    torch.save(state, path)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
