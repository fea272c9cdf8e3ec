"""A LoRA adapter in a torch_dist checkpoint, as ms-swift and Megatron Bridge save them."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

from reshard.checkpoint.adapter import AdapterWeights, refuse_variant, require_alpha
from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.saved_run import SavedRun
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tensors import LORA_A, LORA_B
from reshard.checkpoint.tokenizer.files import merged_model_files
from reshard.containers import dcp, unpickle
from reshard.containers.documents import json_object
from reshard.containers.tracker import ITERATION_FOLDER, TRACKER, parse_tracker
from reshard.errors import InputError, StorageError
from reshard.formats.megatron import lora as factors
from reshard.formats.megatron.args import bridge, mup
from reshard.formats.megatron.args.conflicts import conflicts
from reshard.formats.megatron.args.hybrid import as_gpt
from reshard.formats.megatron.args.run_config import RUN_CONFIG, read_run_config, run_config_args
from reshard.formats.megatron.folder import SIDE_FILES
from reshard.formats.megatron.params import Param, Params
from reshard.formats.megatron.torch_dist.chunks import Mapper
from reshard.formats.megatron.torch_dist.read import COMMON, common_state, is_weight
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
_INNER_FOLDERS = ("tokenizer/", SIDE_FILES)
ONLY_AN_ADAPTER = "a LoRA adapter, with no base model. Give the base model, and this folder as --adapter"


class MegatronAdapter:
    unrunnable = ""

    def __init__(self, store: Reader, files: dict[str, FileInfo]) -> None:
        self._paths = {dcp.INDEX}  # all that decided the merge, beside the factors' own files
        if TRACKER in files:
            run = store
            above = files
            iteration = parse_tracker(bytes(run.read(TRACKER, 0, *above[TRACKER])), run.name(TRACKER))
            refuse_non_persistent(run, iteration)
            store = run.child(iteration)
            files = store.files()
            self._paths.add(f"../{TRACKER}")
        else:
            run = store.child("..")
            above = _above(store)
        if dcp.INDEX not in files:
            raise InputError(f"{store.url} has no adapter_config.json or {dcp.INDEX}. Give a PEFT or Megatron adapter.")
        self.store = store
        self.files = files | {f"../{path}": info for path, info in above.items()}
        self.side_files = merged_model_files(
            SideFiles.among(run, above)
            | SideFiles.among(store, {path: files[path] for path in files if not path.startswith(_INNER_FOLDERS)})
            | SideFiles.among(store, files, "tokenizer/")
            | SideFiles.among(store, files, SIDE_FILES)
        )
        stated: dict[str, Any] = {}
        for folder, held, path in ((run, above, f"../{_ARGS}"), (store, files, _ARGS)):
            if _ARGS in held and not stated:
                stated = json_object(folder.read(_ARGS, 0, *held[_ARGS]), folder.name(_ARGS))
                self._paths.add(path)
        index = dcp.read_index(store, files)
        self._args = unpickle.fields(common_state(store, files, index).get("args")) | stated
        self._paths |= {blob.path for key, blob in index.objects.items() if key.startswith("common_state")}
        self._paths |= files.keys() & {COMMON}
        weights = {k: t for k, t in index.tensors.items() if is_weight(k)}
        self._tensors = {key.removeprefix(tower.LANGUAGE): tensor for key, tensor in weights.items()}
        self.base_name = self._args.get("mcore_model") or self._args.get("model")
        if any(_BRIDGE.fullmatch(key) for key in self._tensors):
            self._alpha = self._read_bridge_settings()
        elif self._args.get("tuner_type", self._args.get("train_type", "lora")) != "lora":
            raise InputError(f"{store.url} is not a LoRA adapter. Convert it as a checkpoint, without --adapter.")
        else:
            self._alpha = require_alpha(self._args.get("lora_alpha"), "lora_alpha", f"The {_ARGS} of {store.url}")
        if self._args.get("use_dora") or any("magnitude" in key for key in self._tensors):
            raise refuse_variant("DoRA", store.url)

    def labels(self, model: Description) -> int:
        head = self._tensors.get(f"output_layer{_SAVED_WHOLE}weight")
        return head.shape[0] if head and head.shape and self._args.get("task_type") == "seq_cls" else 0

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
        """Returns the alpha."""
        if RUN_CONFIG not in self.files:
            raise InputError(f"{self.store.name(RUN_CONFIG)} is missing, and holds the adapter's alpha. Copy it too.")
        self._paths.add(RUN_CONFIG)
        config = read_run_config(self.store, self.files)
        peft, checkpoint = (unpickle.fields(config.get(key)) for key in ("peft", "checkpoint"))
        if config.get("model"):
            self._args |= run_config_args(config, self.store.name(RUN_CONFIG))
        kind = str(peft.get("_target_", "LoRA")).rpartition(".")[2]
        if kind not in ("LoRA", "CanonicalLoRA", "VLMLoRA"):
            raise refuse_variant(kind, self.store.url)
        self.base_name = checkpoint.get("pretrained_checkpoint")
        return require_alpha(peft.get("alpha"), "peft.alpha", self.store.name(RUN_CONFIG))

    def read(self, model: Description) -> AdapterWeights:
        loader = BRIDGE if any(map(_BRIDGE.fullmatch, self._tensors)) else SWIFT
        # An adapter's keys cannot show how the layers are numbered, so it is taken to be that loader's way.
        build = next((build for build in model.family.builds if build.loader == loader), Build(loader))
        params = Params(model.arch, build)
        adapter = AdapterWeights(Inventory(self.store.url), paths=set(self._paths), encodings=params.encodings())
        mapper = Mapper(params, adapter.inventory)
        for key, tensor in sorted(self._tensors.items()):
            for chunk in tensor.chunks:
                adapter.use(key, chunk.blob)
            lora = _SWIFT.fullmatch(key) or _BRIDGE.fullmatch(key)
            if lora and len(tensor.shape) >= 2:
                known = mapper.add(f"{lora['module']}.weight", tensor, self._factor(lora, tensor), key)
            else:
                known = _SAVED_WHOLE in key and mapper.add(key.replace(_SAVED_WHOLE, "."), tensor, label=key)
            if not known:
                adapter.inventory.unknown(key)
        for name in adapter.inventory.names():
            if name.endswith((LORA_A, LORA_B)):
                extent = adapter.inventory.extent(name)
                rank = extent[0] if name.endswith(LORA_A) else extent[1]
                adapter.merge(name.partition("#")[0], rank, self._alpha, bool(self._args.get("use_rslora")))
        return adapter

    def _factor(self, lora: re.Match[str], tensor: dcp.Chunked) -> Callable[[Param], Param | None]:
        if lora["factor"] in ("A", "in"):
            return functools.partial(factors.factor_a, tensor, lora.groupdict().get("part"), LORA_A)
        args = self._args if lora["factor"] == "B" else None
        return functools.partial(factors.factor_b, tensor, lora.groupdict().get("part"), LORA_B, lora.string, args)


def holds_adapter(store: Reader, files: dict[str, FileInfo]) -> bool:
    keys = [key for key in dcp.read_index(store, files).tensors if is_weight(key)]
    return bool(keys) and all(_SWIFT.fullmatch(key) or _BRIDGE.fullmatch(key) or _SAVED_WHOLE in key for key in keys)


def _above(iteration: Reader) -> dict[str, FileInfo]:
    """ms-swift keeps the settings and the tokenizer beside the iteration's folder."""
    with contextlib.suppress(StorageError):  # the user's keys may open this folder alone
        if ITERATION_FOLDER.fullmatch(iteration.url.rpartition("/")[2]) and iteration.child("..").get(_ARGS):
            return iteration.child("..").files()
    return {}
