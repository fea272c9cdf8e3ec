"""The checkpoint that a config.json describes, and its size, for planning before there are any weights."""

import math

from reshard.containers.blob import Blob
from reshard.dtypes import FROM_TORCH, SIZE
from reshard.encodings import registry
from reshard.formats.checkpoint import Checkpoint, Description
from reshard.formats.hf import quantisation
from reshard.formats.hf.entries import entries
from reshard.formats.hf.read import index
from reshard.model import weights
from reshard.storage import Store

SHARD_SIZE = 5_000_000_000


def from_config(model: Description, keep_mtp: bool, store: Store) -> Checkpoint:
    return index(model, release_arrays(model), keep_mtp, store)


def release_arrays(model: Description) -> dict[str, Blob]:
    """Arrays as a release stores them: back to back in shards, quantised where the config says so."""
    arrays, shard, offset, known, declared = {}, 1, 0, weights(model.arch), registry.declared(model.config)
    usual = FROM_TORCH.get(str(model.config.get("dtype") or model.config.get("torch_dtype")), "bf16")
    for weight in entries(model.family, model.arch):
        if offset >= SHARD_SIZE:
            shard, offset = shard + 1, 0
        traits = known[weight.members[0][0]]
        encoding = next((kind for kind in declared if kind.covers(traits)), None)
        plain = "int64" if traits.integer else "fp32" if traits.keeps_precision else usual
        dtypes = [component.dtypes[0] for component in encoding.components] if encoding else [plain]
        for entry, dtype in zip(quantisation.components(weight, encoding), dtypes, strict=True):
            length = math.prod(entry.stored_shape) * SIZE[dtype]
            arrays[entry.key] = Blob(f"model-{shard:05d}.safetensors", offset, length, dtype, entry.stored_shape)
            offset += length
    return arrays


def count(model: Description) -> tuple[int, int, int]:
    """Parameters, tensors and values, as `reshard plan` counts them."""
    parameters = tensors = values = 0
    known = weights(model.arch)
    if model.family_name is None:
        sizes = {name: math.prod(weight.shape) for name, weight in known.items()}
        mtp = tuple(f"layers.{model.arch.layers + number}." for number in range(model.arch.mtp_layers))
        own = (size for name, size in sizes.items() if not known[name].buffer and not name.startswith(mtp))
        return sum(own), len(sizes), sum(sizes.values())
    for entry in entries(model.family, model.arch):
        size = entry.member_size * len(entry.members)
        parameters += 0 if entry.mtp or known[entry.members[0][0]].buffer else size
        tensors, values = tensors + 1, values + size
    return parameters, tensors, values
