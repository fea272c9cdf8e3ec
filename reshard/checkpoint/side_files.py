"""The config, tokenizer and other small files that travel with a model, and the rules by which some stay behind."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from reshard.checkpoint.links import leads_out
from reshard.containers.documents import json_bytes, json_object
from reshard.encodings.base import settings
from reshard.errors import InputError
from reshard.storage import FileInfo, Reader

CONFIG = "config.json"
MANIFEST = "reshard.json"
_NOT_OF_THE_MODEL = (MANIFEST, "latest_checkpointed_iteration.txt")  # ms-swift leaves a tracker beside its export
ADAPTER_CONFIG = "adapter_config.json"
# The forms in which other runtimes take a model.
EXPORTED = r"gguf|ggml|llamafile|onnx|onnx[._]data|h5|keras|msgpack|ot|tflite|litertlm|mlmodel|pte|engine|nemo"
WEIGHTS = re.compile(rf".*\.(safetensors|bin|pt|pth|ckpt|distcp|{EXPORTED})(\.index\.json)?", re.DOTALL)

MAX_SIZE = 256 << 20  # of a file that is read whole. A larger one is only ever streamed
LEFTOVERS = "logs, and what other runs and downloads left in the folder"
OTHER_QUANTISATION = "files that describe another quantisation"
REPLACED = "tokenizer and template files that those of another folder replace"

LEFTOVER = re.compile(
    r"""(runs|logs?|wandb|tensorboard|tb_logs|mlruns|swanlog|(checkpoint-|global_step_?|iter_)[0-9]+)/.*
    | (.*/)?(events\.out\.tfevents\.[^/]* | [^/]*\.log(\.[0-9]+)? | nohup\.out | slurm-[^/]*\.(out|err))
    | trainer_log\.jsonl | logging\.jsonl
    | .*\.(aria2|lftp-pget-status|incomplete|part|partial|crdownload|filepart|gstmp)
    | .*\.(safetensors|bin|pth|gguf)\.(st|tmp|[0-9A-Fa-f]{8})""",
    re.VERBOSE | re.DOTALL,
)
# ModelOpt, GPTQ, AWQ, ExLlama, msModelSlim and AngelSlim. A serving engine believes some of these over the weights.
_OF_A_QUANTISATION = re.compile(
    r"(hf_quant|quantize|quant|quantization|angelslim)_config\.json|quant_model_description\.json|quant_log\.csv"
)
_RECIPE = "recipe.yaml"  # llm-compressor's, but only where the model is quantised


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))


def _is_of_weights(name: str) -> bool:
    return bool(WEIGHTS.fullmatch(name)) or name.rpartition("/")[2] == ADAPTER_CONFIG


def _of_another_quantisation(name: str, beside: Mapping[str, Any], target: Mapping[str, Any]) -> bool:
    """`beside` is the config that the file came with. It goes on only with weights that are still quantised so."""
    before = settings(beside)
    describes = _OF_A_QUANTISATION.fullmatch(name) or (name == _RECIPE and before)
    return bool(describes) and not (before and before == settings(target))


@dataclass(frozen=True)
class Carried:
    """A file that a target takes as it is. It is read only when it is written."""

    store: Reader
    path: str
    info: FileInfo

    @property
    def url(self) -> str:
        return f"{self.store.url}/{self.path}"

    def __len__(self) -> int:
        return self.info.size

    def __bytes__(self) -> bytes:
        return bytes(self.store.read(self.path, 0, *self.info))


SmallFile = bytes | Carried


class SideFiles(Mapping[str, bytes]):
    """Files by their Hugging Face names, read when first asked for.

    Two further kinds are no part of the mapping, so nothing reads them whole. Those that are `unsorted` may or may not
    belong to the model, which other_weights.py decides. Those that are `streamed` do, and go to the target as they are.
    """

    def __init__(
        self,
        places: Mapping[str, tuple[Reader, str, FileInfo]] | None = None,
        read: Mapping[str, bytes] | None = None,
        left: Mapping[str, str] | None = None,
        unsorted: Mapping[str, Carried] | None = None,
        streamed: Mapping[str, Carried] | None = None,
    ) -> None:
        """A file in `read` that has no place was made by us. `left` has the rule for each file that stays behind."""
        self._places = dict(places or {})
        self._read = dict(read or {})
        self.unsorted = dict(unsorted or {})
        self.streamed = {name: file for name, file in (streamed or {}).items() if name not in self}
        self._left = {
            name: rule for name, rule in (left or {}).items() if name not in self and name not in self.streamed
        }
        self._vouched = frozenset[str]()

    @classmethod
    def among(cls, store: Reader, files: Mapping[str, FileInfo], folder: str = "") -> "SideFiles":
        """The folder's files, but for hidden ones. Weights, their subfolders, large files and links stay unsorted."""
        inside = {path.removeprefix(folder): path for path in files if path.startswith(folder)}
        of_weights = {name.split("/")[0] for name in inside if _is_of_weights(name)}
        places = {}
        left = {}
        unsorted = {}
        for name, path in sorted(inside.items()):
            if name in _NOT_OF_THE_MODEL or is_hidden(name):
                continue
            if name.split("/")[0] in of_weights:
                unsorted[name] = Carried(store, path, files[path])
            elif LEFTOVER.fullmatch(name):
                left[name] = LEFTOVERS
            # The weights cannot be read without their config, so a link to that is judged once it is to be copied.
            elif files[path].size > MAX_SIZE or (name != CONFIG and leads_out(store, path)):
                unsorted[name] = Carried(store, path, files[path])
            else:
                places[name] = (store, path, files[path])
        return cls(places, left=left, unsorted=unsorted)

    def __bool__(self) -> bool:
        return bool(len(self) or self.unsorted or self.streamed)

    def __getitem__(self, name: str) -> bytes:
        if name not in self._read:
            self._read[name] = bytes(Carried(*self._places[name]))
        return self._read[name]

    def __contains__(self, name: object) -> bool:
        return name in self._places or name in self._read

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._places, *self._read]))

    def __len__(self) -> int:
        return len(self._places.keys() | self._read.keys())

    def __or__(self, other: "SideFiles") -> "SideFiles":
        kept = self.only(name for name in self if name not in other)
        places = {name: place for name, place in self._places.items() if name in kept or name in other._places}
        return SideFiles(
            places | other._places,
            kept._read | other._read,
            self._left | other._left,
            self.unsorted | other.unsorted,
            self.streamed | other.streamed,
        )

    def only(self, names: Iterable[str]) -> "SideFiles":
        wanted = set(names)
        places = {name: place for name, place in self._places.items() if name in wanted}
        return SideFiles(places, {name: data for name, data in self._read.items() if name in wanted})

    def from_side(self, side: str) -> "SideFiles":
        """Those that lie in one of a job's sources, such as its adapter."""
        places = {name: place for name, place in self._places.items() if place[0].side == side}
        return SideFiles(places, streamed={n: file for n, file in self.streamed.items() if file.store.side == side})

    def without(self, names: Iterable[str], rule: str) -> "SideFiles":
        left = dict.fromkeys(names, rule)
        kept = self.only(name for name in self if name not in left)
        unsorted = {name: file for name, file in self.unsorted.items() if name not in left}
        return SideFiles(kept._places, kept._read, self._left | left, unsorted, self.streamed)

    def without_unsorted(self, names: Iterable[str]) -> "SideFiles":
        """For files that are accounted for elsewhere, such as the model's own weights."""
        gone = set(names)
        files = copy.copy(self)
        files.unsorted = {name: file for name, file in self.unsorted.items() if name not in gone}
        return files

    def sorted_as(self, streamed: Mapping[str, Carried], left: Mapping[str, str]) -> "SideFiles":
        """With just these files streamed, these as well left behind, and none unsorted."""
        files = SideFiles(self._places, self._read, {**self._left, **left}, streamed=streamed)
        files._vouched = self._vouched
        return files

    def with_made(self, files: Mapping[str, bytes]) -> "SideFiles":
        return self | SideFiles(read=files)

    def vouched_by(self, folder: "SideFiles") -> "SideFiles":
        """For weights that are quantised as that folder's are. Its files that say how go on, whatever the config."""
        theirs = folder.only(filter(_OF_A_QUANTISATION.fullmatch, folder))
        stale = (name for name in self if _OF_A_QUANTISATION.fullmatch(name) and name not in theirs)
        files = self.without(stale, OTHER_QUANTISATION) | theirs
        files._vouched = frozenset(theirs)
        return files

    def unvouched(self) -> "SideFiles":
        """For weights that are no longer as they were."""
        return self.without(self._vouched, OTHER_QUANTISATION)

    def document(self, name: str) -> dict[str, Any] | None:
        if name not in self:
            return None
        place = self._places.get(name)
        return json_object(self[name], place[0].name(place[1]) if place else name)

    def config(self) -> dict[str, Any] | None:
        if CONFIG in self.unsorted:
            raise InputError(f"{CONFIG} is past the limit of {MAX_SIZE >> 20} MiB. Use the original one.")
        return self.document(CONFIG)

    def origins(self) -> list[Carried]:
        return [*(Carried(*place) for place in self._places.values()), *self.streamed.values()]

    def left(self, config: Mapping[str, Any]) -> dict[str, list[str]]:
        """The files that each rule keeps out of a target with this config."""
        by_rule: dict[str, list[str]] = {}
        for name, rule in sorted(self._fitting(config)._left.items()):
            by_rule.setdefault(rule, []).append(name)
        return by_rule

    def with_config(self, config: Mapping[str, Any]) -> dict[str, SmallFile]:
        """Every file that fits this config, byte for byte. config.json is written afresh only if it differs."""
        kept = self._fitting(config)
        files = {name: Carried(*self._places[name]) if name in self._places else self[name] for name in kept}
        files |= self.streamed
        if not config:
            return files
        return files | {CONFIG: self[CONFIG] if self.config() == config else json_bytes(config)}

    def _fitting(self, config: Mapping[str, Any]) -> "SideFiles":
        beside = self.config() or {}
        unfit = (name for name in self if name not in self._vouched and _of_another_quantisation(name, beside, config))
        return self.without(unfit, OTHER_QUANTISATION)
