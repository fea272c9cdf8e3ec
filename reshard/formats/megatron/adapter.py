"""A LoRA adapter in a torch_dist checkpoint, as ms-swift and Megatron Bridge save them."""

import contextlib
from typing import Any, NamedTuple

from reshard import gap_names
from reshard.checkpoint.adapter import AdapterWeights, refuse_checkpoint, refuse_variant, require_alpha
from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.inventory import MTP_DROPPED, Inventory
from reshard.checkpoint.saved_run import SavedRun
from reshard.checkpoint.side_files import ADAPTER_CONFIG, SideFiles
from reshard.checkpoint.tensors import LORA_A, LORA_B
from reshard.checkpoint.tokenizer.files import merged_model_files
from reshard.containers import dcp, unpickle
from reshard.containers.documents import read_json
from reshard.containers.megatron_state import COMMON
from reshard.containers.tracker import ITERATION_FOLDER, MAX_TRACKER_BYTES, TRACKER, parse_tracker
from reshard.errors import InputError, StorageError
from reshard.formats.megatron.adapted_weights import SAVED_WHOLE, mapper_for
from reshard.formats.megatron.args import bridge, interleaved, mup
from reshard.formats.megatron.args.conflicts import conflicts
from reshard.formats.megatron.args.hybrid import as_gpt
from reshard.formats.megatron.args.run_config import RUN_CONFIG, class_name, read_run_config, run_config_args
from reshard.formats.megatron.folder import SIDE_FILES, TOKENIZER_FILES
from reshard.formats.megatron.lora import factor_key
from reshard.formats.megatron.params import EMBEDDING, OUTPUT
from reshard.formats.megatron.torch_dist.read import common_state, is_weight
from reshard.formats.megatron.towers import tower
from reshard.formats.megatron.trackers import refuse_non_persistent
from reshard.formats.peft.settings import require_plain_lora
from reshard.gaps import Gap
from reshard.loaders import BRIDGE, SWIFT
from reshard.storage import FileInfo, Reader

_ARGS = "args.json"
_VERL_EXPORT = f"{SIDE_FILES}adapter"  # beside its shards
_VERL_SETTINGS = f"{_VERL_EXPORT}/{ADAPTER_CONFIG}"
_INNER_FOLDERS = (TOKENIZER_FILES, SIDE_FILES)
ONLY_AN_ADAPTER = "a LoRA adapter, with no base model. Give the base model, and this folder as --adapter"


class _AdapterFolders(NamedTuple):
    """An iteration's folder, and the one above, where ms-swift and verl keep the settings and the tokenizer."""

    iteration: Reader
    files: dict[str, FileInfo]
    run: Reader
    run_files: dict[str, FileInfo]


class MegatronAdapter:
    def __init__(self, store: Reader, files: dict[str, FileInfo]) -> None:
        """`store` is the run's folder or an iteration's."""
        self._paths = {dcp.INDEX}  # all that decided the merge, beside the factors' own files
        if TRACKER in files:
            folders = _from_run(store, files)
            self._paths.add(f"../{TRACKER}")
        else:
            folders = _AdapterFolders(store, files, store.child(".."), _run_files(store))
        self.store = folders.iteration
        if dcp.INDEX not in folders.files:
            raise InputError(
                f"{self.store.url} has no adapter_config.json or {dcp.INDEX}. Give a PEFT or Megatron adapter."
            )
        self.files = folders.files | {f"../{path}": info for path, info in folders.run_files.items()}
        self.side_files = merged_model_files(_side_files(folders))
        index = dcp.read_index(self.store, folders.files)
        self._tensors = {
            key.removeprefix(tower.LANGUAGE): tensor for key, tensor in index.tensors.items() if is_weight(key)
        }
        if not any(factor_key(key) or SAVED_WHOLE in key for key in self._tensors):
            raise refuse_checkpoint(self.store.url)
        self._is_of_bridge = any(factor.of_bridge for factor in map(factor_key, self._tensors) if factor)
        self._args = self._read_args(folders, index)
        self.base_name = self._args.get("mcore_model") or self._args.get("model")
        self._alpha = self._bridge_alpha(folders) if self._is_of_bridge else self._swift_alpha()
        if self._args.get("use_dora") or any("magnitude" in key for key in self._tensors):
            raise refuse_variant("DoRA", self.store.url)
        if any("experts." in key and "linear_fc1" in key for key in self._tensors):
            interleaved.require_plain_factors(self._args)

    def _read_args(self, folders: _AdapterFolders, index: dcp.Index) -> dict[str, Any]:
        """The args of the common state, under those of ms-swift's args.json."""
        stated: dict[str, Any] = {}
        if _ARGS in folders.run_files:
            stated = _read_args_file(folders.run, folders.run_files)
            self._paths.add(f"../{_ARGS}")
        if _ARGS in folders.files and not stated:
            stated = _read_args_file(folders.iteration, folders.files)
            self._paths.add(_ARGS)
        self._paths |= {blob.path for key, blob in index.objects.items() if key.startswith("common_state")}
        self._paths |= folders.files.keys() & {COMMON}
        common = common_state(folders.iteration, folders.files, index)
        return unpickle.fields(common.get("args")) | stated

    def _swift_alpha(self) -> float:
        if self._args.get("tuner_type", self._args.get("train_type", "lora")) != "lora":
            raise refuse_checkpoint(self.store.url)
        return require_alpha(self._args.get("lora_alpha"), "lora_alpha", f"The {_ARGS} of {self.store.url}")

    def labels(self, model: Description) -> int:
        """How many labels its classifier has, or 0 if it has none."""
        head = self._tensors.get(f"output_layer{SAVED_WHOLE}weight")
        if head is None or not head.shape or self._args.get("task_type") != "seq_cls":
            return 0
        return head.shape[0]

    def vocabulary(self, model: Description) -> int:
        """Its tables are padded, so they do not show one."""
        return 0

    def head_bias(self, model: Description) -> bool:
        return f"output_layer{SAVED_WHOLE}bias" in self._tensors

    def touches_tables(self, model: Description) -> bool:
        """Whether it changes one table by itself. One that is trained in place stays tied to the other."""
        of_tables = {key for key in self._tensors if key.startswith(("output_layer.", "embedding."))}
        in_place = of_tables & {EMBEDDING, OUTPUT}
        if in_place and of_tables != in_place and model.arch.tied:
            raise refuse_variant("factors on tied tables that it also trains", self.store.url)
        return of_tables != in_place

    def gaps(self, base: Description) -> list[Gap]:
        """The settings that its run had otherwise than the base."""
        args = bridge.without_own_settings(SavedRun(as_gpt(self._args)), base.family).args
        phrases = conflicts(base.arch, args)
        if mup.ON in args and not mup.same(mup.beyond_config(base.arch, args), base.origin.factors):
            phrases.append("muP's factors differ")
        if not phrases:
            return []
        sentence = (
            f"The adapter was trained on a model with other settings than the base has: {'; '.join(phrases)}. Give a "
            "base that has them, which --set can make."
        )
        return [Gap(gap_names.ADAPTER_SETTINGS, sentence)]

    def _bridge_alpha(self, folders: _AdapterFolders) -> float:
        if RUN_CONFIG in self.files:
            return self._read_run_config()
        if _VERL_SETTINGS in folders.run_files:
            return self._read_verl_settings(folders.run, folders.run_files)
        raise InputError(
            f"{self.store.name(RUN_CONFIG)} is missing, and holds the adapter's alpha. Copy it too, or verl's "
            f"../{_VERL_SETTINGS}. If the run saved neither, write its alpha there, as in `peft: {{alpha: 32}}`."
        )

    def _read_verl_settings(self, above: Reader, files: dict[str, FileInfo]) -> float:
        """Take the base's name from the PEFT folder that verl exports, and return the alpha.

        The factors are still read from the shards, since only those have what else training has moved.
        """
        self._paths.add(f"../{_VERL_SETTINGS}")
        where = above.name(_VERL_SETTINGS)
        config = read_json(above, _VERL_SETTINGS, files[_VERL_SETTINGS])
        require_plain_lora(config, where)
        if config.get("alpha_pattern") or config.get("use_rslora"):
            raise InputError(f"{where} scales its factors as Bridge does not. Give {above.name(_VERL_EXPORT)} instead.")
        self.base_name = config.get("base_model_name_or_path")
        return require_alpha(config.get("lora_alpha"), "lora_alpha", where)

    def _read_run_config(self) -> float:
        """Take the model's settings and the base's name from run_config.yaml, and return the alpha."""
        self._paths.add(RUN_CONFIG)
        config = read_run_config(self.store, self.files)
        peft = unpickle.fields(config.get("peft"))
        if config.get("model"):
            self._args |= run_config_args(config, self.store.name(RUN_CONFIG))
        kind = class_name(peft.get("_target_", "LoRA"))
        if kind not in ("LoRA", "CanonicalLoRA", "VLMLoRA"):
            raise refuse_variant(kind, self.store.url)
        self.base_name = unpickle.fields(config.get("checkpoint")).get("pretrained_checkpoint")
        return require_alpha(peft.get("alpha"), "peft.alpha", self.store.name(RUN_CONFIG))

    def read(self, model: Description) -> AdapterWeights:
        inventory = Inventory(self.store.url)
        kept = {}
        for key, tensor in sorted(self._tensors.items()):
            if key.startswith("mtp.") and not model.arch.mtp_layers:
                inventory.drop(key, MTP_DROPPED)
            else:
                kept[key] = tensor
        mapper = mapper_for(model, BRIDGE if self._is_of_bridge else SWIFT, kept, inventory, self._args)
        adapter = AdapterWeights(inventory, paths=set(self._paths), encodings=mapper.params.encodings())
        if mapper.params.build.hybrid:
            adapter.unrunnable = "it applies no adapter whose layers are numbered as a HybridModel's"
        for key, tensor in kept.items():
            for chunk in tensor.chunks:
                adapter.use(key, chunk.blob)
            if not mapper.add(key, tensor):
                inventory.unknown(key)
        for name in inventory.names():
            if name.endswith((LORA_A, LORA_B)):
                rows, columns = inventory.extent(name)
                rank = rows if name.endswith(LORA_A) else columns
                adapter.merge(name.partition("#")[0], rank, self._alpha, bool(self._args.get("use_rslora")))
        return adapter


def holds_adapter(store: Reader, files: dict[str, FileInfo]) -> bool:
    """Whether a torch_dist folder has an adapter's weights, and not those that they adapt."""
    keys = {key for key in dcp.read_index(store, files).tensors if is_weight(key)}
    adapted = {factor.weight for factor in map(factor_key, keys) if factor}
    if adapted:
        return adapted.isdisjoint(keys)
    return any(SAVED_WHOLE in key for key in keys)


def _from_run(run: Reader, run_files: dict[str, FileInfo]) -> _AdapterFolders:
    size = min(run_files[TRACKER].size, MAX_TRACKER_BYTES)
    name = parse_tracker(bytes(run.read(TRACKER, 0, size)), run.name(TRACKER))
    refuse_non_persistent(run, name)
    iteration = run.child(name)
    return _AdapterFolders(iteration, iteration.files(), run, run_files)


def _run_files(iteration: Reader) -> dict[str, FileInfo]:
    """The files of the folder above, if that is a run of ms-swift, or holds the settings of verl."""
    with contextlib.suppress(StorageError):  # the user's keys may open this folder alone
        run = iteration.child("..")
        if ITERATION_FOLDER.fullmatch(iteration.url.rpartition("/")[2]) and run.get(_ARGS):
            return run.files()
        if iteration.url.endswith("/dist_ckpt") and run.get(_VERL_SETTINGS):
            return {SIDE_FILES + path: info for path, info in run.child(SIDE_FILES.rstrip("/")).files().items()}
    return {}


def _read_args_file(store: Reader, files: dict[str, FileInfo]) -> dict[str, Any]:
    return read_json(store, _ARGS, files[_ARGS])


def _side_files(folders: _AdapterFolders) -> SideFiles:
    """Of two files of one name, that which lies further in counts."""
    at_the_top = {path: info for path, info in folders.files.items() if not path.startswith(_INNER_FOLDERS)}
    above = SIDE_FILES if _VERL_SETTINGS in folders.run_files else ""
    side_files = SideFiles.among(folders.run, folders.run_files, above) | SideFiles.among(folders.iteration, at_the_top)
    for inner in _INNER_FOLDERS:
        side_files = side_files | SideFiles.among(folders.iteration, folders.files, inner)
    return side_files
