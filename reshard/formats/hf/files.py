"""Which files of a Hugging Face folder hold the weights, and the arrays in them."""

import re
from collections.abc import Mapping

from reshard.containers.blob import Blob
from reshard.containers.documents import json_object
from reshard.containers.state_dict import file_arrays
from reshard.errors import InputError, some
from reshard.storage import FileInfo, Store, safe_path
from reshard.storage.parallel import for_each

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ENTRY_FILES = (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")  # as transformers prefers them
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


def holds_weights(files: Mapping[str, FileInfo]) -> bool:
    return any(path in ENTRY_FILES or _SHARD.fullmatch(path) for path in files)


def read_arrays(store: Store, files: Mapping[str, FileInfo]) -> dict[str, Blob]:
    entry = next((name for name in ENTRY_FILES if name in files), None)
    if entry is None:
        raise InputError(f"{store.name(INDEX)} is missing, so the download or conversion did not finish. Finish it.")
    if not entry.endswith(".json"):
        return file_arrays(store, entry, files[entry])
    weight_map = json_object(store.read(entry, 0, *files[entry]), store.name(entry)).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(path, str) for path in weight_map.values()):
        raise InputError(f"{store.name(entry)} has no usable weight_map. Copy or download it again.")
    shards = sorted(safe_path(path, store.name(entry)) for path in set(weight_map.values()))
    if missing := [path for path in shards if path not in files]:
        raise InputError(f"{store.name(entry)} names {some(missing)}, missing from the folder. Finish the download.")
    arrays: dict[str, Blob] = {}
    for held in for_each(store, lambda path: file_arrays(store, path, files[path]), shards):
        if twice := held.keys() & arrays.keys():
            raise InputError(f"Two shards in {store.url} hold {some(sorted(twice))}. Download the model again.")
        arrays |= held
    if absent := [key for key in weight_map if key not in arrays]:
        raise InputError(f"{store.name(entry)} lists {some(absent)}, which no shard holds. Download the model again.")
    return arrays
