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
from reshard.pieces import new
from reshard.storage import Store

SHARD_SIZE = 5_000_000_000


def from_config(model: Description, keep_mtp: bool, store: Store) -> Checkpoint:
    return index(model, release_arrays(model), keep_mtp, store)


def release_arrays(model: Description) -> dict[str, Blob]:
    """Arrays as a release stores them: back to back in shards, quantised where the config says so."""
    arrays, shard, offset, known, declared = {}, 1, 0, weights(model.arch), registry.declared(model.config)
    usual = FROM_TORCH.get(str(model.config.get("dtype") or model.config.get("torch_dtype")), "bf16")
    patterns: dict[object, list[tuple[quantisation.Held, int]]] = {}
    path = f"model-{shard:05d}.safetensors"
    for weight in entries(model.family, model.arch):
        if offset >= SHARD_SIZE:
            shard, offset, path = shard + 1, 0, f"model-{shard + 1:05d}.safetensors"
        traits, encoding = known[weight.members[0][0]], None
        for kind in declared:
            if kind.covers(traits):
                encoding = kind
                break
        plain = "int64" if traits.integer else "fp32" if traits.keeps_precision else usual
        if not (held := patterns.get(alike := (id(encoding), plain, len(weight.members), weight[2:]))):
            dtypes = [component.dtypes[0] for component in encoding.components] if encoding else [plain]
            parts = quantisation.pattern(weight, encoding, dtypes)
            held = patterns[alike] = [(part, math.prod(part.stored_shape) * SIZE[part.dtype]) for part in parts]
        for (_, key, dtype, shape, _), length in held:
            arrays[key(weight.key)] = new(Blob, (path, offset, length, dtype, shape, None, False, None))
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
