"""A PEFT LoRA adapter: adapter_config.json, and weights under the base's Hugging Face names."""

import dataclasses
import re
from typing import Any

from reshard.containers.blob import Blob
from reshard.containers.documents import json_object
from reshard.containers.state_dict import file_arrays
from reshard.errors import InputError
from reshard.formats.adapters.tokenizer import taken
from reshard.formats.adapters.weights import AdapterWeights, refuse_variant
from reshard.formats.checkpoint import Description
from reshard.formats.hf.entries import Entry, entries, other_entries
from reshard.formats.side_files import SideFiles
from reshard.formats.stored import LORA_A, LORA_B, Inventory
from reshard.model import matrix
from reshard.pieces import Box, Piece
from reshard.storage import FileInfo, Store

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "aLoRA",
    "arrow_config": "Arrow",
    "use_bdlora": "block-diagonal LoRA",
    "layer_replication": "layer_replication",
    "trainable_token_indices": "trainable_token_indices",
    "target_parameters": "target_parameters",
    "lora_bias": "lora_bias",
    "fan_in_fan_out": "fan_in_fan_out",
}
_CHANGES_THE_BASE = re.compile(r"pissa|olora|corda|loftq|lora_ga", re.IGNORECASE)
_LORA = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")


class PeftAdapter:
    def __init__(self, store: Store, files: dict[str, FileInfo]) -> None:
        self.store, self.files = store, files
        self._config = config = json_object(store.read(CONFIG, 0, *files[CONFIG]), store.name(CONFIG))
        variants = [name for key, name in _VARIANTS.items() if config.get(key)]
        if config.get("peft_type") != "LORA":
            variants.append(f"the peft_type {config.get('peft_type')!r} instead of 'LORA'")
        if _CHANGES_THE_BASE.match(str(config.get("init_lora_weights"))):
            variants.append(f"init_lora_weights={config['init_lora_weights']!r}")
        if variants:
            raise refuse_variant(variants[0], store.url)
        path = next((path for path in _WEIGHTS if path in files), None)
        if path is None:
            raise InputError(f"{store.name(_WEIGHTS[0])} is missing. Copy the whole adapter.")
        arrays = file_arrays(store, path, files[path])
        self._arrays = {_WRAPPERS.sub("", key.removeprefix("base_model.model.")): blob for key, blob in arrays.items()}
        self.side_files = taken(SideFiles.among(store, files))
        self.base_name = config.get("base_model_name_or_path")
        self._modules = {_module(key) for key in self._arrays}

    def labels(self, model: Description) -> int:
        """Above 0 if it holds a classifier's head."""
        keys = _table_keys(model, labels=1) - _table_keys(model)
        return next((matrix(self._arrays[key].shape)[0] for key in sorted(keys) if key in self._arrays), 0)

    def touches_tables(self, model: Description) -> bool:
        return not self._modules.isdisjoint(map(_module, _table_keys(model)))

    def read(self, model: Description) -> AdapterWeights:
        adapter = AdapterWeights(Inventory(self.store.url), paths={CONFIG})
        known = {e.key: e for e in (*other_entries(model.family, model.arch), *entries(model.family, model.arch))}
        for key, blob in self._arrays.items():
            adapter.use(key, blob)
            lora = _LORA.fullmatch(key)
            entry = known.get(f"{lora[1]}.weight" if lora else key)
            if entry is None or (lora and (len(entry.shape) != 2 or len(entry.members) > 1 or len(blob.shape) != 2)):
                adapter.inventory.unknown(key)
            elif lora:
                self._factor(key, blob, lora, entry, adapter)
            else:
                adapter.inventory.check_shape(key, blob.shape, entry.stored_shape)
                for member in range(len(entry.members)):
                    adapter.inventory.add(key, blob, entry.pieces(member, member * entry.member_size))
        return adapter

    def _factor(self, key: str, blob: Blob, lora: re.Match[str], entry: Entry, adapter: AdapterWeights) -> None:
        module, names, (rows, columns) = lora[1], entry.members[0], entry.shape
        rank = self._setting("rank_pattern", module, "r")
        if type(rank) is not int:
            raise InputError(f"{self.store.name(CONFIG)} has the rank {rank!r}. Restore it.")
        # An embedding's factors are the transposes of a linear layer's, and each other's.
        flipped = bool(lora[2])
        tall = (lora[3] == "B") != flipped
        shape = (rows * len(names), rank) if tall else (rank, columns)
        adapter.inventory.check_shape(key, blob.shape, shape[::-1] if flipped else shape)
        steps = (1, shape[0]) if flipped else (shape[1], 1)
        for i, name in enumerate(names):
            box, offset = (Box.whole(rows, rank), i * rows * steps[0]) if tall else (Box.whole(*shape), 0)
            adapter.inventory.add(key, blob, [Piece(name + (LORA_B if tall else LORA_A), box, offset, *steps)])
            alpha = self._setting("alpha_pattern", module, "lora_alpha")
            adapter.merge(name, rank, alpha, bool(self._config.get("use_rslora")))

    def _setting(self, patterns: str, module: str, default: str) -> Any:
        """PEFT takes the first pattern that matches the end of the module's name, from a dot."""
        try:
            for pattern, value in (self._config.get(patterns) or {}).items():
                if re.search(r"\)[*+{]", pattern) or len(re.findall(r"[*+{]", pattern)) > 4:
                    raise ValueError(f"{pattern!r} repeats so much that matching might not end")
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
        except (re.error, ValueError, AttributeError) as error:
            raise InputError(f"{patterns} in {self.store.name(CONFIG)} cannot be used: {error}. Correct it.") from error
        return self._config.get(default, 8)


def _module(key: str) -> str:
    return lora[1] if (lora := _LORA.fullmatch(key)) else key.rpartition(".")[0]


def _table_keys(model: Description, labels: int = 0) -> set[str]:
    """The embedding's and the output layer's, were they untied."""
    family, arch = model.family, dataclasses.replace(model.arch, tied=False, labels=labels, mtp_layers=0)
    spellings = (*entries(family, arch), *other_entries(family, arch))
    return {entry.key for entry in spellings if entry.members in ([("embed",)], [("head",)])}
