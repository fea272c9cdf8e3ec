"""A PEFT LoRA adapter: adapter_config.json, and weights under the base's Hugging Face names."""

import dataclasses
import re
from typing import Any, NamedTuple

from reshard.checkpoint.adapter import AdapterWeights, refuse_variant
from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.side_files import ADAPTER_CONFIG, SideFiles
from reshard.checkpoint.tokenizer.files import merged_model_files
from reshard.containers.documents import read_json
from reshard.containers.sharded import Array, Arrays, blobs
from reshard.containers.state_dict import file_arrays
from reshard.errors import InputError
from reshard.formats.hf.entry import Entry
from reshard.formats.hf.in_memory import state_dict
from reshard.formats.hf.keys import entries, other_entries
from reshard.formats.peft.by_module import ByModule
from reshard.formats.peft.factors import Factor, experts_flipped
from reshard.formats.peft.settings import require_plain_lora
from reshard.gaps import Gap
from reshard.model import matrix
from reshard.storage import FileInfo, Reader

FORMAT = "peft"
CONFIG = ADAPTER_CONFIG
ROOT = "base_model.model."
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_LORA = re.compile(r"(?P<wrapper>.+)\.lora_(?P<embedding>embedding_)?(?P<letter>[AB])(?:\.default)?(?:\.weight)?")
_INSIDE = ".base_layer"
_PARAMETERS = ("weight", "gate_up_proj", "up_proj", "down_proj")  # in the order that modules register them
_WHOLE_MODEL = re.compile(r"^(model\.language_model\.|language_model\.model\.)")
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")


class NoFactorsError(InputError):
    """A folder has an adapter's settings, but not its values."""


class _SavedFactor(NamedTuple):
    factor: Factor
    module: str  # the name by which the settings know it
    of_embedding: bool


def open_folder(store: Reader, files: dict[str, FileInfo]) -> "PeftAdapter":
    config = read_json(store, CONFIG, files[CONFIG])
    path = next((path for path in WEIGHTS if path in files), None)
    arrays = file_arrays(store, path, files[path]) if path else {}
    adapter = PeftAdapter(store, files, CONFIG, config, arrays)
    if path is None:
        raise NoFactorsError(f"{store.name(WEIGHTS[0])} is missing. Copy the whole adapter.")
    if not arrays or any(0 in array.shape for array in arrays.values()):
        raise NoFactorsError(
            f"The factors in {store.name(path)} are empty, as when they are saved under ZeRO 3 or FSDP without being "
            "gathered. The trained ones are in the trainer's own folder, such as global_step500: copy that too."
        )
    adapter.side_files = merged_model_files(SideFiles.among(store, files))
    adapter.unrunnable = ""
    return adapter


class PeftAdapter:
    def __init__(
        self, store: Reader, files: dict[str, FileInfo], path: str, config: dict[str, Any], arrays: Arrays
    ) -> None:
        """`path` is that of the config."""
        self.store = store
        self.files = files
        self._path = path
        self._config = config
        self.side_files = SideFiles()
        self.unrunnable = "it applies an adapter only from PEFT's or Megatron's own files"
        require_plain_lora(config, store.name(path))
        self._ranks = self._by_module("rank_pattern", "r")
        self._alphas = self._by_module("alpha_pattern", "lora_alpha")
        self._as_saved = {key.removeprefix(ROOT): array for key, array in arrays.items()}
        self._arrays = {_plain(key): array for key, array in self._as_saved.items()}  # one copy of each
        self.base_name = config.get("base_model_name_or_path")
        self._modules = {_module(key) for key in self._arrays}

    def gaps(self, base: Description) -> list[Gap]:
        """PEFT saves none of the base's settings."""
        return []

    def labels(self, model: Description) -> int:
        """Above 0 if it holds a classifier's head."""
        for key in sorted(_classifier_keys(model)):
            if key in self._arrays:
                return self._rows(key)
        return 0

    def vocabulary(self, model: Description) -> int:
        """The rows of its embedding, if it holds that whole, and a head to go with it."""
        rows = [self._rows(key) for key in _table_keys(model) if key in self._arrays]
        tables = 1 if self.labels(model) else 2  # a classifier's head has no row for each token
        if len(rows) == tables and len(set(rows)) == 1:
            return rows[0]
        return 0

    def _rows(self, key: str) -> int:
        rows, _ = matrix(self._arrays[key].shape)
        return rows

    def head_bias(self, model: Description) -> bool:
        return any(f"{_module(key)}.bias" in self._arrays for key in _classifier_keys(model))

    def touches_tables(self, model: Description) -> bool:
        tables = self._modules.intersection(map(_module, _table_keys(model)))
        if len(tables) == 1 and model.arch.tied and self._config.get("ensure_weight_tying") and not self.labels(model):
            raise refuse_variant("ensure_weight_tying with only one of the two tables saved", self.store.url)
        return bool(tables)

    def read(self, model: Description) -> AdapterWeights:
        adapter = AdapterWeights(Inventory(self.store.url), paths={self._path}, unrunnable=self.unrunnable)
        known = _entries_by_key(model)
        saved = []
        for key, array in self._as_saved.items():
            for blob in blobs(array):
                adapter.use(key, blob)
            lora = _LORA.fullmatch(key)
            if not lora:
                _add_whole(adapter.inventory, key, array, known.get(_plain(key)))
                continue
            entry, module = self._adapted(lora["wrapper"], known)
            if entry is None or len(entry.shape) != 2 or len(array.shape) != 2:
                adapter.inventory.unknown(key)
                continue
            factor = Factor(key, array, entry, lora["letter"], self._rank(module))
            saved.append(_SavedFactor(factor, module, bool(lora["embedding"])))
        self._add_factors(adapter, saved)
        return adapter

    def _add_factors(self, adapter: AdapterWeights, saved: list[_SavedFactor]) -> None:
        flipped = experts_flipped([one.factor for one in saved], self.store.url)
        for factor, module, of_embedding in saved:
            factor.add_to(adapter.inventory, of_embedding or (flipped and factor.entry.is_stacked))
            alpha = self._alphas.of(module)
            for name in factor.names:
                adapter.merge(name, factor.rank, alpha, bool(self._config.get("use_rslora")), factor.rows)

    def _adapted(self, wrapper: str, known: dict[str, Entry]) -> tuple[Entry | None, str]:
        """The array that a wrapper changes, and the name by which the settings know it.

        PEFT wraps a module once for each of its target parameters, so the last one's wrapper is outermost.
        """
        module = wrapper.replace(_INSIDE, "")
        targets = self._config.get("target_parameters") or ()
        targeted = []
        for leaf in _PARAMETERS:
            key = f"{module}.{leaf}"
            if key in known and any(f".{key}".endswith(f".{target}") for target in targets):
                targeted.append(key)
        depth = wrapper.count(_INSIDE)
        if len(targeted) > depth:
            key = targeted[-1 - depth]
            return known[key], key
        entry = known.get(f"{wrapper}.weight")
        if entry is None or len(entry.members) != 1:
            return None, module
        return entry, module

    def _by_module(self, patterns: str, default: str) -> ByModule:
        origin = f"{patterns} in {self.store.name(self._path)}"
        return ByModule(self._config.get(patterns) or {}, self._config.get(default, 8), origin)

    def _rank(self, module: str) -> int:
        rank = self._ranks.of(module)
        if type(rank) is not int:
            raise InputError(f"{self.store.name(self._path)} has the rank {rank!r}. Restore it.")
        return rank


def _entries_by_key(model: Description) -> dict[str, Entry]:
    """Under the names of transformers' parameters, and under those of the files, which win."""
    in_memory = list(state_dict(model))
    in_files = [*other_entries(model.family, model.arch), *entries(model.family, model.arch)]
    known = {entry.key: entry for entry in in_memory + in_files}
    return {inner: entry for key, entry in known.items() for inner in _in_smaller_models(key)} | known


def _in_smaller_models(key: str) -> set[str]:
    """A key as the classes that load only a part of the model have it: without the tower, the head, or both."""
    text_only = _WHOLE_MODEL.sub("model.", key).removeprefix("language_model.")
    return {text_only, text_only.removeprefix("model."), key.removeprefix("model.")}


def _add_whole(inventory: Inventory, key: str, array: Array, entry: Entry | None) -> None:
    if entry is None:
        inventory.unknown(key)
        return
    inventory.check_shape(key, array.shape, entry.stored_shape)
    for member in range(len(entry.members)):
        inventory.add_array(key, array, entry.pieces_in_array(member))


def _plain(key: str) -> str:
    return key if _LORA.fullmatch(key) else _WRAPPERS.sub("", key)


def _module(key: str) -> str:
    lora = _LORA.fullmatch(key)
    return lora["wrapper"] if lora else key.rpartition(".")[0]


def _classifier_keys(model: Description) -> set[str]:
    return _table_keys(model, labels=1) - _table_keys(model)


def _table_keys(model: Description, labels: int = 0) -> set[str]:
    """The keys of the embedding and the output layer, were they untied."""
    family = model.family
    arch = dataclasses.replace(model.arch, tied=False, labels=labels, mtp_layers=0)
    spellings = (*entries(family, arch), *other_entries(family, arch))
    keys = {entry.key for entry in spellings if entry.members in ([("embed",)], [("head",)])}
    return keys.union(*map(_in_smaller_models, keys))
