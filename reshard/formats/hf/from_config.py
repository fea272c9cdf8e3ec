"""The checkpoint that a config.json describes, and its size, for planning before there are any weights."""

import math
from collections.abc import Callable

from reshard.checkpoint.checkpoint import Checkpoint, Description, ReadOptions
from reshard.config import ModelConfig
from reshard.containers.blob import Blob
from reshard.containers.unpickle import fields
from reshard.dtypes import SIZE
from reshard.encodings import registry
from reshard.encodings.base import Config, Encoding, settings
from reshard.expressions import Expressions
from reshard.formats.hf import quantisation
from reshard.formats.hf.entry import Entry
from reshard.formats.hf.keys import entries
from reshard.formats.hf.read import index
from reshard.model import Weight, weights
from reshard.pieces import new
from reshard.storage import Reader

SHARD_SIZE = 5_000_000_000


def from_config(model: Description, reading: ReadOptions, store: Reader) -> Checkpoint:
    return index(model, release_arrays(model), reading, store)


def release_arrays(model: Description) -> dict[str, Blob]:
    """Arrays as a release stores them: back to back in shards, quantised where the config says so."""
    known = weights(model.arch)
    encoding_of = _encoding_chooser(model)
    usual_dtype = ModelConfig(model.config).dtype or "bf16"
    # Each array of a weight with its length, worked out once for all the weights that are alike.
    patterns: dict[object, list[tuple[quantisation.ArrayPattern, int]]] = {}
    arrays = {}
    shard = 1
    path = _shard_path(shard)
    offset = 0
    for entry in entries(model.family, model.arch):
        if offset >= SHARD_SIZE:
            shard += 1
            path = _shard_path(shard)
            offset = 0
        weight = known[entry.members[0][0]]
        encoding = encoding_of(weight, entry.key)
        plain_dtype = usual_dtype
        if weight.integer:
            plain_dtype = "int64"
        elif weight.keeps_precision:
            plain_dtype = "fp32"
        likeness = id(encoding), plain_dtype, len(entry.members), entry.shape, entry.fused, entry.stored, entry.heights
        pattern = patterns.get(likeness)
        if pattern is None:
            pattern = _sized_pattern(entry, encoding, plain_dtype)
            patterns[likeness] = pattern
        for (_, key_of, dtype, shape, _), length in pattern:  # by position, as this runs for every array
            arrays[key_of(entry.key)] = new(Blob, (path, offset, length, dtype, shape, None, False, None))
            offset += length
    return arrays


def _shard_path(number: int) -> str:
    return f"model-{number:05d}.safetensors"


def _sized_pattern(
    entry: Entry, encoding: Encoding | None, plain_dtype: str
) -> list[tuple[quantisation.ArrayPattern, int]]:
    dtypes = [component.dtypes[0] for component in encoding.components] if encoding else [plain_dtype]
    arrays = quantisation.pattern(entry, encoding, dtypes)
    return [(array, math.prod(array.stored_shape) * SIZE[array.dtype]) for array in arrays]


def _encoding_chooser(model: Description) -> Callable[[Weight, str], Encoding | None]:
    """A function that gives the encoding in which a release with this config holds a weight under a key."""
    declared = registry.declared(model.config)
    is_ignored = _ignored(model.config)
    # A list of what is left plain replaces the habit of quantising only the experts.
    routed = bool(model.arch.moe_layers) and not is_ignored

    def encoding_of(weight: Weight, key: str) -> Encoding | None:
        for encoding in declared:
            if encoding.covers(weight, routed):
                return None if is_ignored and is_ignored(key) else encoding
        return None

    return encoding_of


def _ignored(config: Config) -> Callable[[str], object] | None:
    """Whether the config's `ignore` names a key. With no headers to go by, that list is all there is."""
    listed = fields(settings(config)).get("ignore")
    if not isinstance(listed, list):
        return None
    names = {f"{name}.weight" for name in listed}
    expressions = [str(name).removeprefix("re:") for name in listed if str(name).startswith("re:")]
    patterns = Expressions(expressions, "the config's ignore list")
    return lambda key: key in names or patterns.matches(key.removesuffix(".weight"))


def count(model: Description) -> tuple[int, int, int]:
    """Parameters, tensors and values, as `reshard plan` counts them."""
    known = weights(model.arch)
    if model.family_name is None:
        sizes = {name: math.prod(weight.shape) for name, weight in known.items()}
        mtp = tuple(f"layers.{model.arch.layers + number}." for number in range(model.arch.mtp_layers))
        counted = (size for name, size in sizes.items() if not known[name].buffer and not name.startswith(mtp))
        return sum(counted), len(sizes), sum(sizes.values())
    parameters = 0
    tensors = 0
    values = 0
    for entry in entries(model.family, model.arch):
        size = entry.member_size * len(entry.members)
        if not entry.mtp and not known[entry.members[0][0]].buffer:
            parameters += size
        tensors += 1
        values += size
    return parameters, tensors, values
