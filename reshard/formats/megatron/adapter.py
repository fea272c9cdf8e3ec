"""A LoRA adapter in a torch_dist checkpoint, as ms-swift and Megatron Bridge save them."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from reshard.checkpoint.adapter import AdapterWeights, refuse_variant, require_alpha
from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.saved_run import SavedRun
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tensors import LORA_A, LORA_B
from reshard.checkpoint.tokenizer.files import merged_model_files
from reshard.containers import dcp, unpickle
from reshard.containers.documents import read_json
from reshard.containers.megatron_state import COMMON
from reshard.containers.tracker import ITERATION_FOLDER, MAX_TRACKER_BYTES, TRACKER, parse_tracker
from reshard.errors import InputError, StorageError
from reshard.formats.megatron import lora as factors
from reshard.formats.megatron.args import bridge, interleaved, mup
from reshard.formats.megatron.args.conflicts import conflicts
from reshard.formats.megatron.args.hybrid import as_gpt
from reshard.formats.megatron.args.run_config import RUN_CONFIG, class_name, read_run_config, run_config_args
from reshard.formats.megatron.folder import SIDE_FILES, TOKENIZER_FILES
from reshard.formats.megatron.params import Param, Params
from reshard.formats.megatron.torch_dist.chunks import Mapper
from reshard.formats.megatron.torch_dist.read import common_state, is_weight
from reshard.formats.megatron.torch_dist.weight_shards import WeightShards
from reshard.formats.megatron.towers import tower
from reshard.formats.megatron.trackers import refuse_non_persistent
from reshard.gaps import Gap
from reshard.loaders import BRIDGE, SWIFT, Build
from reshard.storage import FileInfo, Reader

_SWIFT = re.compile(r"(?P<module>.+)\.lora_(?P<factor>[AB])\.default\.weight")
_BRIDGE = re.compile(
    r"(?P<module>.+)\.adapter\.(?:adapter_(?P<part>q|k|v|gate|up)\.)?linear_(?P<factor>in|out)\.weight"
)
_SAVED_WHOLE = ".modules_to_save.default."
_ARGS = "args.json"
_INNER_FOLDERS = (TOKENIZER_FILES, SIDE_FILES)
ONLY_AN_ADAPTER = "a LoRA adapter, with no base model. Give the base model, and this folder as --adapter"


class _AdapterFolders(NamedTuple):
    """An iteration's folder, and its run's, where ms-swift keeps the settings and the tokenizer."""

    iteration: Reader
    files: dict[str, FileInfo]
    run: Reader
    run_files: dict[str, FileInfo]


class MegatronAdapter:
    unrunnable = ""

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
        self._is_of_bridge = any(map(_BRIDGE.fullmatch, self._tensors))
        self._args = self._read_args(folders, index)
        self.base_name = self._args.get("mcore_model") or self._args.get("model")
        self._alpha = self._read_bridge_settings() if self._is_of_bridge else self._swift_alpha()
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
            raise InputError(f"{self.store.url} is not a LoRA adapter. Convert it as a checkpoint, without --adapter.")
        return require_alpha(self._args.get("lora_alpha"), "lora_alpha", f"The {_ARGS} of {self.store.url}")

    def labels(self, model: Description) -> int:
        """How many labels its classifier has, or 0 if it has none."""
        head = self._tensors.get(f"output_layer{_SAVED_WHOLE}weight")
        if head is None or not head.shape or self._args.get("task_type") != "seq_cls":
            return 0
        return head.shape[0]

    def vocabulary(self, model: Description) -> int:
        """Its tables are padded, so they do not show one."""
        return 0

    def head_bias(self, model: Description) -> bool:
        return f"output_layer{_SAVED_WHOLE}bias" in self._tensors

    def touches_tables(self, model: Description) -> bool:
        return any(key.startswith(("output_layer.", "embedding.")) for key in self._tensors)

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
        return [Gap("adapter_settings", sentence)]

    def _read_bridge_settings(self) -> float:
        """Take the model's settings and the base's name from run_config.yaml, and return the alpha."""
        if RUN_CONFIG not in self.files:
            raise InputError(f"{self.store.name(RUN_CONFIG)} is missing, and holds the adapter's alpha. Copy it too.")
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
        loader = BRIDGE if self._is_of_bridge else SWIFT
        # An adapter's keys cannot show how the layers are numbered, so it is taken to be that loader's way.
        build = next((build for build in model.family.builds if build.loader == loader), Build(loader))
        params = Params(model.arch, build)
        adapter = AdapterWeights(Inventory(self.store.url), paths=set(self._paths), encodings=params.encodings())
        mapper = Mapper(params, adapter.inventory, WeightShards(self._args))
        for key, tensor in sorted(self._tensors.items()):
            for chunk in tensor.chunks:
                adapter.use(key, chunk.blob)
            if not self._place(mapper, key, tensor):
                adapter.inventory.unknown(key)
        for name in adapter.inventory.names():
            if name.endswith((LORA_A, LORA_B)):
                rows, columns = adapter.inventory.extent(name)
                rank = rows if name.endswith(LORA_A) else columns
                adapter.merge(name.partition("#")[0], rank, self._alpha, bool(self._args.get("use_rslora")))
        return adapter

    def _place(self, mapper: Mapper, key: str, tensor: dcp.Chunked) -> bool:
        """Add a factor, or a weight that was saved whole. False if the model has no place for it."""
        lora = _SWIFT.fullmatch(key) or _BRIDGE.fullmatch(key)
        if lora and len(tensor.shape) >= 2:
            return mapper.add(f"{lora['module']}.weight", tensor, self._factor(lora, tensor), key)
        if _SAVED_WHOLE in key:
            return mapper.add(key.replace(_SAVED_WHOLE, "."), tensor, label=key)
        return False

    def _factor(self, lora: re.Match[str], tensor: dcp.Chunked) -> Callable[[Param], Param | None]:
        """What makes this factor's parameter from that of the weight."""
        part = lora.groupdict().get("part")
        if lora["factor"] in ("A", "in"):
            return functools.partial(factors.factor_a, tensor, part, LORA_A)
        swift_args = self._args if lora.re is _SWIFT else None
        return functools.partial(factors.factor_b, tensor, part, LORA_B, lora.string, swift_args)


def holds_adapter(store: Reader, files: dict[str, FileInfo]) -> bool:
    """Whether a torch_dist folder has weights, and all are an adapter's."""
    keys = [key for key in dcp.read_index(store, files).tensors if is_weight(key)]
    return bool(keys) and all(_SWIFT.fullmatch(key) or _BRIDGE.fullmatch(key) or _SAVED_WHOLE in key for key in keys)


def _from_run(run: Reader, run_files: dict[str, FileInfo]) -> _AdapterFolders:
    size = min(run_files[TRACKER].size, MAX_TRACKER_BYTES)
    name = parse_tracker(bytes(run.read(TRACKER, 0, size)), run.name(TRACKER))
    refuse_non_persistent(run, name)
    iteration = run.child(name)
    return _AdapterFolders(iteration, iteration.files(), run, run_files)


def _run_files(iteration: Reader) -> dict[str, FileInfo]:
    """The files of the folder above, if that is a run of ms-swift."""
    with contextlib.suppress(StorageError):  # the user's keys may open this folder alone
        run = iteration.child("..")
        if ITERATION_FOLDER.fullmatch(iteration.url.rpartition("/")[2]) and run.get(_ARGS):
            return run.files()
    return {}


def _read_args_file(store: Reader, files: dict[str, FileInfo]) -> dict[str, Any]:
    return read_json(store, _ARGS, files[_ARGS])


def _side_files(folders: _AdapterFolders) -> SideFiles:
    """Of two files of one name, that which lies further in counts."""
    at_the_top = {path: info for path, info in folders.files.items() if not path.startswith(_INNER_FOLDERS)}
    side_files = SideFiles.among(folders.run, folders.run_files) | SideFiles.among(folders.iteration, at_the_top)
    for inner in _INNER_FOLDERS:
        side_files = side_files | SideFiles.among(folders.iteration, folders.files, inner)
    return side_files
