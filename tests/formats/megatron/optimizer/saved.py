"""Read and damage checkpoints with torch alone."""

import io
import pickle
import shutil
import warnings

import torch
from torch.distributed import checkpoint as dcp

import reshard

STATE = "optimizer.state."


def convert(source, target, to="megatron", **options):
    return reshard.convert(source, target, to, executor="local", **options)


def copy(run, into):
    return shutil.copytree(run, into / "copy")


def folder(run):
    return max(run.glob("iter_*"))


def index(run):
    return dcp.FileSystemReader(folder(run)).read_metadata()


def tensors(run):
    entries = index(run).state_dict_metadata
    held = {
        key.replace(".fp32_param.", ".param."): (key, torch.full(entry.size, torch.nan).to(entry.properties.dtype))
        for key, entry in entries.items()
        if hasattr(entry, "size")
    }
    with warnings.catch_warnings(action="ignore"):
        dcp.load(dict(held.values()), checkpoint_id=folder(run), no_dist=True)
    return {name: tensor for name, (_, tensor) in held.items()}


def assert_same_state(ours, megatrons, vocab=301, without="\0"):
    """Every state tensor of Megatron's own save is in ours, bit for bit, padding rows aside."""
    found = tensors(ours)
    wanted = {key: t for key, t in tensors(megatrons).items() if key.startswith(STATE) and without not in key}
    assert {key.split(".")[2] for key in wanted} == {"param", "exp_avg", "exp_avg_sq"}
    for key, tensor in wanted.items():
        rows = vocab if key.endswith(("word_embeddings.weight", "output_layer.weight")) else None
        assert tensor.any(), f"{key} is all zeros, and would prove nothing"
        assert torch.equal(found[key][:rows].view(torch.int32), tensor[:rows].view(torch.int32)), key


def assert_same_keyed_state(ours, megatrons, vocab=None):
    """For any optimizer: ours has state for just the weights of Megatron's own save by name, and the same bits."""
    found, wanted = tensors(ours), tensors(megatrons)
    roles = {key.split(".")[2] for key in wanted if key.startswith(STATE)}
    assert roles - {"param"}
    for key, tensor in wanted.items():
        if key.startswith(STATE):
            rows = vocab if key.endswith(("word_embeddings.weight", "output_layer.weight")) else None
            assert torch.equal(found[key][:rows].view(torch.int32), tensor[:rows].view(torch.int32)), key
        else:
            moments = (f"{STATE}{role}.{key}" for role in roles - {"param"})
            assert all((moment in found) == (moment in wanted) for moment in moments), key


def edit_chunk(run, key, offset, change):
    """Rewrite one chunk in place, and return it as it was. `key` is the start and the end of its key."""
    [place] = (
        place
        for item, place in index(run).storage_data.items()
        if item.fqn.startswith(key[0]) and item.fqn.endswith(key[1]) and tuple(item.offset) == offset
    )
    with open(folder(run) / place.relative_path, "r+b") as file:
        file.seek(place.offset)
        item = file.read(place.length)
        tensor = torch.load(io.BytesIO(item))
        before, after = (t.contiguous().view(torch.uint8).numpy().tobytes() for t in (tensor, change(tensor.clone())))
        file.seek(place.offset + item.index(before))
        file.write(after)
    return tensor


def edit_index(run, change):
    metadata = index(run)
    change(metadata.state_dict_metadata)
    (folder(run) / ".metadata").write_bytes(pickle.dumps(metadata))
