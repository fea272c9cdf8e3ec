"""The index of a Hugging Face checkpoint, which says in which file each tensor is."""

from collections.abc import Mapping

from reshard.containers.documents import read_json
from reshard.errors import InputError
from reshard.storage import FileInfo, Reader, safe_path

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
BIN_INDEX = "pytorch_model.bin.index.json"
ENTRY_FILES = (SINGLE, INDEX, "pytorch_model.bin", BIN_INDEX)  # as transformers prefers them
NAMED_ENTRY = "transformers_weights"  # the key of a config that names the file to open in place of those


def read_weight_map(store: Reader, path: str, info: FileInfo) -> dict[str, str]:
    """By each tensor's name, the file that the index at this path gives for it."""
    name = store.name(path)
    weight_map = read_json(store, path, info).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise InputError(f"{name} has no usable weight_map. Copy or download it again.")
    return weight_map


def shard_paths(weight_map: Mapping[str, str], index_name: str) -> list[str]:
    """The files that a weight map names, in order. One that lies outside the folder is refused."""
    return sorted(safe_path(shard, index_name) for shard in set(weight_map.values()))
