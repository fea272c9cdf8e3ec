"""The checkpoint that a config.json describes, and its size, for planning before there are any weights."""

import math
import re
from collections.abc import Callable

from reshard.checkpoint.checkpoint import Checkpoint, Description, ReadOptions
from reshard.config import ModelConfig
from reshard.containers.blob import Blob
from reshard.containers.unpickle import fields
from reshard.dtypes import SIZE
from reshard.encodings import registry
from reshard.encodings.base import Config, settings
from reshard.errors import InputError
from reshard.formats.hf import quantisation
from reshard.formats.hf.keys import entries
from reshard.formats.hf.read import index
from reshard.model import weights
from reshard.pieces import new
from reshard.storage import Reader

SHARD_SIZE = 5_000_000_000


def from_config(model: Description, reading: ReadOptions, store: Reader) -> Checkpoint:
    return index(model, release_arrays(model), reading, store)


def release_arrays(model: Description) -> dict[str, Blob]:
    """Arrays as a release stores them: back to back in shards, quantised where the config says so."""
    arrays = {}
    shard = 1
    offset = 0
    known = weights(model.arch)
    declared = registry.declared(model.config)
    usual = ModelConfig(model.config).dtype or "bf16"
    patterns: dict[object, list[tuple[quantisation.Held, int]]] = {}
    routed = bool(model.arch.moe_layers)
    ignored = _ignored(model.config)
    path = f"model-{shard:05d}.safetensors"
    for weight in entries(model.family, model.arch):
        if offset >= SHARD_SIZE:
            shard, offset, path = shard + 1, 0, f"model-{shard + 1:05d}.safetensors"
        traits = known[weight.members[0][0]]
        encoding = None
        for kind in declared:
            if kind.covers(traits, routed and not ignored) and not (ignored and ignored(weight.key)):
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


def _ignored(config: Config) -> Callable[[str], object] | None:
    """Whether the config's `ignore` names a key. With no headers to go by, that list is all there is."""
    listed = fields(settings(config)).get("ignore")
    if not isinstance(listed, list):
        return None
    names = {f"{name}.weight" for name in listed}
    try:
        pattern = re.compile("|".join(f"(?:{str(name)[3:]})" for name in listed if str(name).startswith("re:")) or "$^")
    except re.error as error:
        raise InputError(
            f"The config's ignore list has a damaged pattern ({error}). Use the original config."
        ) from None
    return lambda key: key in names or pattern.match(key.removesuffix(".weight"))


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
        tensors = tensors + 1
        values = values + size
    return parameters, tensors, values
