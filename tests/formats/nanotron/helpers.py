"""Goldens, and ways to look into and damage a checkpoint with the real safetensors library."""

import json

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import reshard
from tests.support import golden, tiny

GOLDENS = sorted(
    path.name.removeprefix("nanotron_").removesuffix(".tar.xz") for path in golden.ARCHIVES.glob("nanotron_*.tar.xz")
)
# nanotron's heads share out the hidden size. Equal widths would hide a missed transpose from any check of shapes.
FITTING = {"hidden_size": 48, "num_attention_heads": 8, "head_dim": None, "intermediate_size": 48}
QKV = "model/model/decoder/1/pp_block/attn/qkv_proj"


def unpack(name, folder):
    return golden.unpack(f"nanotron_{name}", folder)


def save_tiny(path, family, **changes):
    return tiny.save(path, family, **FITTING | changes)


def convert(source, target, to, **options):
    reshard.convert(source, target, to, executor="local", **options)
    return target


def shard(rank, ranks=2):
    return f"{QKV}/model_weight_pp-rank-0-of-1_tp-rank-{rank}-of-{ranks}.safetensors"


def weights(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def shards(folder):
    """The array and the record of each file, by its path."""
    found = {}
    for path in (folder / "model").rglob("*.safetensors"):
        with safe_open(path, "pt") as file:
            assert file.keys() == ["data"]
            found[str(path.relative_to(folder))] = file.get_tensor("data").clone(), file.metadata() or {}
    return found


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "reshard.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def identical(ours, theirs, by_value=False):
    if by_value:
        ours, theirs = ours.float(), theirs.float()
    same_kind = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    return same_kind and torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


def differing(ours, theirs):
    """The tensors of two Hugging Face folders that differ. nanotron keeps routers in fp32, so those go by value."""
    ours, theirs = weights(ours), weights(theirs)
    assert ours
    assert ours.keys() == theirs.keys()
    return [name for name in ours if not identical(ours[name], theirs[name], name.endswith("mlp.gate.weight"))]


def edit_json(path, without=(), **changes):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))


def edit_shard(path, change=lambda data: data, **record):
    """None removes a key from the record."""
    with safe_open(path, "pt") as file:
        data, metadata = file.get_tensor("data").clone(), (file.metadata() or {}) | record
    save_file({"data": change(data).contiguous()}, path, {k: v for k, v in metadata.items() if v is not None})
