"""The checkpoint that a config.json describes, for planning before there are any weights."""

import math

from reshard.containers.blob import Blob
from reshard.dtypes import FROM_TORCH, SIZE
from reshard.formats.checkpoint import Checkpoint, Description
from reshard.formats.hf import quantisation
from reshard.formats.hf.entries import Entry, entries
from reshard.formats.hf.read import index
from reshard.formats.stored import MX_CODES, MX_EXPONENTS, SCALES
from reshard.model import Weight, weights
from reshard.storage import Store

SHARD_SIZE = 5_000_000_000


def imagine(model: Description, keep_mtp: bool, store: Store) -> Checkpoint:
    block = quantisation.fp8_block(model.config)
    return index(model, imagined_arrays(model), block, keep_mtp, store)


def imagined_arrays(model: Description) -> dict[str, Blob]:
    """Arrays as a release stores them: back to back in shards, quantised where the config says so."""
    arrays, shard, offset, known = {}, 1, 0, weights(model.arch)
    for weight in entries(model.family, model.arch):
        if offset >= SHARD_SIZE:
            shard, offset = shard + 1, 0
        for entry, dtype in _released(weight, known[weight.members[0][0]], model):
            length = math.prod(entry.stored_shape) * SIZE[dtype]
            arrays[entry.key] = Blob(f"model-{shard:05d}.safetensors", offset, length, dtype, entry.stored_shape)
            offset += length
    return arrays


def _released(weight: Entry, traits: Weight, model: Description) -> list[tuple[Entry, str]]:
    name, method = weight.members[0][0], quantisation.method(model.config)
    if method == "fp8" and traits.quantisable:
        return [(weight, "fp8"), (weight.companion(SCALES, quantisation.fp8_block(model.config)), "fp32")]
    if method == "mxfp4" and traits.quantisable and ".experts." in name:
        return [(weight.companion(kind, None), "uint8") for kind in (MX_CODES, MX_EXPONENTS)]
    usual = FROM_TORCH.get(str(model.config.get("dtype") or model.config.get("torch_dtype")), "bf16")
    return [(weight, "fp32" if traits.keeps_precision else usual)]
