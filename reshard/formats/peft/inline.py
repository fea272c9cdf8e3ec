"""A LoRA adapter in a trainer's state dict, where PEFT's wrappers hold it beside the base's weights."""

import re

from reshard.containers.documents import read_json
from reshard.containers.dtensor import read_ranks
from reshard.containers.sharded import Array, Arrays
from reshard.errors import InputError
from reshard.formats.format import Files
from reshard.formats.peft.read import CONFIG, ROOT, PeftAdapter
from reshard.formats.trainers.ranks import verl_paths
from reshard.storage import Reader

_SETTINGS = (CONFIG, f"lora_adapter/{CONFIG}", "lora_train_meta.json")  # the last two are verl's
_OF_THE_ADAPTER = re.compile(r"\.(lora_\w+|modules_to_save)\.")
_AROUND_THE_BASE = re.compile(rf"^{re.escape(ROOT)}|(?<=\.)(base_layer|original_module)\.")


def split(arrays: Arrays) -> tuple[Arrays, dict[str, Array]]:
    """The base's arrays under its own keys, and the adapter's."""
    adapter = {key: array for key, array in arrays.items() if key.startswith(ROOT) and _OF_THE_ADAPTER.search(key)}
    if not adapter:
        return arrays, {}
    base = {_AROUND_THE_BASE.sub("", key): array for key, array in arrays.items() if key not in adapter}
    return base, adapter


def adapter(store: Reader, files: Files, arrays: Arrays) -> PeftAdapter:
    path = next((path for path in _SETTINGS if path in files), None)
    settings = read_json(store, path, files[path]) if path else {}
    if not path or not settings.keys() >= {"r", "lora_alpha"}:
        raise InputError(
            f"{store.url} holds a LoRA adapter, but not its alpha. Copy the run's {CONFIG} there. If it has none and "
            "is a plain LoRA, put its r and lora_alpha in "
            f'{store.name(_SETTINGS[-1])}, as in {{"r": 8, "lora_alpha": 16}}.'
        )
    return PeftAdapter(store, files, path, {"peft_type": "LORA"} | settings, arrays)


def from_ranks(store: Reader, files: Files) -> PeftAdapter:
    _, arrays = split(read_ranks(store, files, verl_paths(store, files)).arrays)
    return adapter(store, files, arrays)
