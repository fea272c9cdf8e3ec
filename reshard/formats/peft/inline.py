"""A LoRA adapter in a trainer's state dict, where PEFT's wrappers hold it beside the base's weights."""

import contextlib
import re
from typing import Any

from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tokenizer.files import merged_model_files
from reshard.containers.documents import read_json
from reshard.containers.sharded import Array, Arrays
from reshard.errors import InputError, StorageError
from reshard.formats.format import Files
from reshard.formats.peft.read import CONFIG, ROOT, PeftAdapter
from reshard.storage import Reader

_SETTINGS = (CONFIG, f"lora_adapter/{CONFIG}", "lora_train_meta.json")  # the last two are verl's
_BELOW_A_PEFT_FOLDER = re.compile(r"global_step[0-9]+|pytorch_model_fsdp_[0-9]+")  # as transformers' Trainer has them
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
    """The adapter in a trainer's folder, from these arrays of its state dict."""
    path = next((path for path in _SETTINGS if path in files), None)
    if path:
        return _opened(store, files, path, read_json(store, path, files[path]), arrays)
    above = store.child("..")
    files_above = _peft_files_above(store)
    settings = read_json(above, CONFIG, files_above[CONFIG]) if CONFIG in files_above else {}
    files = files | {f"../{path}": info for path, info in files_above.items()}
    opened = _opened(store, files, f"../{CONFIG}", settings, arrays)
    opened.side_files = merged_model_files(SideFiles.among(above, files_above))
    return opened


def _peft_files_above(store: Reader) -> Files:
    """The files of the folder above, if that is the PEFT folder that was saved with this one."""
    with contextlib.suppress(StorageError):  # the user's keys may open this folder alone
        above = store.child("..")
        if _BELOW_A_PEFT_FOLDER.fullmatch(store.url.rpartition("/")[2]) and above.get(CONFIG):
            return above.files()
    return {}


def _opened(store: Reader, files: Files, path: str, settings: dict[str, Any], arrays: Arrays) -> PeftAdapter:
    if not settings.keys() >= {"r", "lora_alpha"}:
        raise InputError(
            f"{store.url} holds a LoRA adapter, but not its alpha. Copy the run's {CONFIG} there. If it has none and "
            "is a plain LoRA, put its r and lora_alpha in "
            f'{store.name(_SETTINGS[-1])}, as in {{"r": 8, "lora_alpha": 16}}.'
        )
    return PeftAdapter(store, files, path, {"peft_type": "LORA"} | settings, _trained(arrays, settings))


def _trained(arrays: Arrays, settings: dict[str, Any]) -> Arrays:
    """What training has moved. A save that leaves the base out holds nothing else."""
    if not any(key.endswith(".base_layer.weight") for key in arrays):
        return {key: array for key, array in arrays.items() if ".original_module." not in key}
    _, trained = split(arrays)
    if settings.get("bias") in ("all", "lora_only"):
        trained |= {key: arrays[key] for key in arrays if key.endswith(".bias") and ".original_module." not in key}
    return trained
