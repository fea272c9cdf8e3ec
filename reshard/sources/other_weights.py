"""Which further weights in a model's folder are copies of it, and which are more of it, such as a value head.

Names settle the usual ones. For the rest the headers do, and a file is carried unless they show it to be a copy.
"""

import functools
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.side_files import ADAPTER_CONFIG, EXPORTED, LEFTOVER, LEFTOVERS, WEIGHTS, Carried
from reshard.containers.state_dict import file_arrays
from reshard.errors import InputError
from reshard.formats.hf.entry import Entry
from reshard.formats.hf.files import BIN_SHARD
from reshard.formats.hf.keys import entries, other_entries
from reshard.pieces import Shape
from reshard.storage.parallel import for_each

COPIES = "other copies of the weights"
TRAINER_STATE = "a trainer's state and its own shards"
OTHER_SAVE = "weights of another save"
OTHER_ADAPTER = "the files of an adapter"
CARRIED = ""  # in place of a rule

_OF_AN_ADAPTER = re.compile(rf"{re.escape(ADAPTER_CONFIG)}|adapter_model\.(safetensors|bin)")
_OF_A_TRAINER = re.compile(
    r"""(optimizer|optim|scheduler|lr_scheduler|scaler|sampler|dataloader|dl_state_dict|rng|rng_state|random_states
        | training_args|(latest_)?train(er|ing)?_state|extra_state|common|data)([-_.](state|dict|rank|[0-9]+))*\.\w+
    | optimizer_pp-.* | tp-[0-9]+-of-.*\.pt | lr_scheduler_pp-.* | \w+_world_size_[0-9]+_rank_[0-9]+\.pt
    | .*_(model|optim)_states\.pt | model_(optim_)?rng\.pt | distrib_optim\.pt | .*\.distcp
    | shard-[0-9]+-model-.*""",
    re.VERBOSE,
)
_COPY = re.compile(
    rf"""(original|metal|onnx|openvino|coreml|mlx)/.* | .*\.(mlpackage|mlmodelc)/.* | .*\.({EXPORTED})
    | (.*/)?(consolidated|openvino_|ggml-)[^/]*
    | (pytorch_)?model[^/]*\.(fp16|bf16|fp32|fp8)[-.][^/]* | pytorch_model_fsdp[^/]* | model\.(bin|pt|pth|ckpt)
    | [^/]*\.index\.json""",
    re.VERBOSE | re.DOTALL,
)
SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_SHARD_NUMBER = re.compile(r"[-_]\d+-of-\d+")
_SHARE_OF_A_COPY = 0.75  # a copy has more of the model's vectors than this
_IN_A_LAYER = re.compile(r"\.\d+\.")


def rules(files: Mapping[str, Carried], model: Description) -> dict[str, str]:
    """For each unsorted file, the rule by which it stays behind, or CARRIED."""
    decided = _by_name(files)
    groups = defaultdict[str, list[str]](list)  # the shards of one model are judged together
    for name in files:
        if name not in decided and WEIGHTS.fullmatch(name):
            groups[posixpath.dirname(name) or _SHARD_NUMBER.sub("", name)].append(name)
    keys = _ModelKeys(model)
    for names in groups.values():
        shapes = _shapes([files[name] for name in names])
        decided |= dict.fromkeys(names, keys.rule_for(shapes, names[0]))
    return _with_companions(decided, files)


def possibly_carried(names: Collection[str]) -> list[str]:
    """Those that no rule leaves behind by its name alone."""
    decided = _by_name(names)
    decided |= {name: CARRIED for name in names if name not in decided and WEIGHTS.fullmatch(name)}
    return [name for name, rule in _with_companions(decided, names).items() if rule == CARRIED]


def is_of_an_adapter(name: str) -> bool:
    return bool(_OF_AN_ADAPTER.fullmatch(posixpath.basename(name)))


def top_folder(name: str) -> str:
    """The first part of a path. A subfolder's files are carried or left together."""
    return name.partition("/")[0]


def _by_name(names: Collection[str]) -> dict[str, str]:
    """The rule for each file that its name alone leaves behind."""
    adapters = {posixpath.dirname(name) for name in names if is_of_an_adapter(name)} - {""}
    decided = {}
    for name in names:
        folder, last = posixpath.split(name)
        if LEFTOVER.fullmatch(name):
            decided[name] = LEFTOVERS
        elif is_of_an_adapter(name) or folder in adapters:
            decided[name] = OTHER_ADAPTER
        elif not WEIGHTS.fullmatch(name):
            continue
        elif _OF_A_TRAINER.fullmatch(last):
            decided[name] = TRAINER_STATE
        elif SHARD.fullmatch(name):
            decided[name] = OTHER_SAVE
        elif _COPY.fullmatch(name) or BIN_SHARD.fullmatch(name):
            decided[name] = COPIES
    return decided


def _with_companions(decided: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """The rule for every file. A subfolder's other files go where its weights go, and with any that is carried."""
    by_folder: dict[str, str] = {}
    for name, rule in decided.items():
        folder = top_folder(name)
        so_far = by_folder.get(folder)
        if so_far is None or (so_far != CARRIED and rule != LEFTOVERS):
            by_folder[folder] = rule
    return {name: decided.get(name, by_folder.get(top_folder(name), CARRIED)) for name in names}


def _shapes(files: list[Carried]) -> dict[str, Shape]:
    """The shape of each key in the shards of one model."""
    shapes: dict[str, Shape] = {}
    for of_one_file in for_each(files[0].store, _shapes_in, files):
        shapes |= of_one_file
    return shapes


def _shapes_in(file: Carried) -> dict[str, Shape]:
    try:
        arrays = file_arrays(file.store, file.path, file.info)
    except InputError:  # it is no state dict, so nothing shows it to be a copy
        return {}
    return {key: blob.shape for key, blob in arrays.items()}


class _ModelKeys:
    """The model's Hugging Face keys, in every spelling. They are worked out only if a file has to be held to them."""

    def __init__(self, model: Description) -> None:
        self._model = model

    @functools.cached_property
    def _entries(self) -> dict[str, Entry]:
        family = self._model.family
        arch = self._model.arch
        if arch.layers and not self._model.family_name:  # it has no Hugging Face keys
            return {}
        spellings = itertools.chain(other_entries(family, arch), entries(family, arch))
        return {_bare(entry.key): entry for entry in spellings}

    def rule_for(self, shapes: Mapping[str, Shape], name: str) -> str:
        """The rule for the file `name`, which with its fellow shards holds arrays of these shapes."""
        shapes = {_bare(key): shape for key, shape in shapes.items()}
        if not shapes:
            return CARRIED
        is_copy = self._is_copy(shapes)
        if "/" in name:
            return COPIES if is_copy else CARRIED
        if is_copy:
            return OTHER_SAVE if name.startswith("model") and name.endswith(".safetensors") else COPIES
        # Some engines load every file beside the weights, so these would replace the model's own tensors.
        if all(self._holds(key, shape) for key, shape in shapes.items()):
            return OTHER_SAVE
        return CARRIED

    def _holds(self, key: str, shape: Shape) -> bool:
        return key in self._entries and self._entries[key].stored_shape == shape

    def _is_copy(self, shapes: Mapping[str, Shape]) -> bool:
        """Whether they are the model's, with no further head. Vectors show that: no quantisation reshapes them."""
        vectors = {entry.first_tensor for entry in self._entries.values() if len(entry.stored_shape) == 1}
        present = {self._entries[key].first_tensor for key, shape in shapes.items() if self._holds(key, shape)}
        if len(vectors & present) <= _SHARE_OF_A_COPY * len(vectors):
            return False
        modules = {key.rpartition(".")[0] for key in self._entries} | {"lm_head", "rotary_emb"}
        return all(_IN_A_LAYER.search(key) or key.rpartition(".")[0] in modules for key in shapes)


def _bare(key: str) -> str:
    """A key without what wrappers put before it."""
    return re.sub(r"^((module|base_model|model|_orig_mod)\.)+", "", key)
