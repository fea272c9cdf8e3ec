"""The config, tokenizer and other small files that travel with a model, and the rules by which some stay behind."""

import copy
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from reshard.checkpoint.links import leads_out
from reshard.containers.documents import json_bytes, json_object
from reshard.encodings.base import settings
from reshard.errors import InputError
from reshard.storage import FileInfo, Reader

Parsed = TypeVar("Parsed")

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
    """Whether the file describes a quantisation that the target lacks. `beside` is the config that it came with."""
    before = settings(beside)
    if before and before == settings(target):
        return False
    if before and name == _RECIPE:
        return True
    return bool(_OF_A_QUANTISATION.fullmatch(name))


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
        return bytes(self.store.read(self.path, 0, self.info.size, self.info.version))


SmallFile = bytes | Carried


class _SideFile:
    """One file, read once and parsed once, however many selections of side files it is in."""

    def __init__(self, content: SmallFile) -> None:
        self.content = content  # bytes, if reshard made it
        self.parsed: dict[Callable[[bytes], Any], Any] = {}  # by the function that parsed it

    @property
    def origin(self) -> Carried | None:
        return self.content if isinstance(self.content, Carried) else None

    @functools.cached_property
    def data(self) -> bytes:
        return bytes(self.content)


class SideFiles(Mapping[str, bytes]):
    """Files by their Hugging Face names, read when first asked for.

    Two further kinds are no part of the mapping, so nothing reads them whole. Those that are `unsorted` may or may not
    belong to the model, which is decided once that is known. Those that are `streamed` do, and go to the target as
    they are.
    """

    def __init__(self, made: Mapping[str, bytes] | None = None, unsorted: Mapping[str, Carried] | None = None) -> None:
        """From files that lie in no store. `among` finds those that do."""
        self._files = {name: _SideFile(data) for name, data in (made or {}).items()}
        self.unsorted = dict(unsorted or {})
        self.streamed: dict[str, Carried] = {}
        self._left: dict[str, str] = {}  # the rule for each file that stays behind
        self._vouched = frozenset[str]()  # files that describe the weights' quantisation, whatever the config says

    @classmethod
    def among(cls, store: Reader, files: Mapping[str, FileInfo], folder: str = "") -> "SideFiles":
        """The folder's files, but for hidden ones. Weights, their subfolders, large files and links stay unsorted."""
        paths = {path.removeprefix(folder): path for path in files if path.startswith(folder)}
        of_weights = {name.split("/")[0] for name in paths if _is_of_weights(name)}
        result = cls()
        for name, path in sorted(paths.items()):
            if name in _NOT_OF_THE_MODEL or is_hidden(name):
                continue
            file = Carried(store, path, files[path])
            if name.split("/")[0] in of_weights:
                result.unsorted[name] = file
            elif LEFTOVER.fullmatch(name):
                result._left[name] = LEFTOVERS
            # The weights cannot be read without their config, so a link to that is judged once it is to be copied.
            elif len(file) > MAX_SIZE or (name != CONFIG and leads_out(store, path)):
                result.unsorted[name] = file
            else:
                result._files[name] = _SideFile(file)
        return result

    @classmethod
    def of_config(cls, origin: Carried, data: bytes) -> "SideFiles":
        """A config alone, under any name, that has been read already."""
        config = _SideFile(origin)
        config.data = data
        return _assembled({CONFIG: config})

    def __bool__(self) -> bool:
        return bool(self._files or self.unsorted or self.streamed)

    def __getitem__(self, name: str) -> bytes:
        return self._files[name].data

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        """Those that lie in a store come before those that were made."""
        return iter(sorted(self._files, key=lambda name: self._files[name].origin is None))

    def __len__(self) -> int:
        return len(self._files)

    def __or__(self, other: "SideFiles") -> "SideFiles":
        return _assembled(
            self._files | other._files,
            left=self._left | other._left,
            unsorted=self.unsorted | other.unsorted,
            streamed=self.streamed | other.streamed,
        )

    def only(self, names: Iterable[str]) -> "SideFiles":
        wanted = set(names)
        return _assembled({name: file for name, file in self._files.items() if name in wanted})

    def from_side(self, side: str) -> "SideFiles":
        """Those that lie in one of a job's sources, such as its adapter."""
        files = {
            name: file
            for name, file in self._files.items()
            if file.origin is not None and file.origin.store.side == side
        }
        streamed = {name: file for name, file in self.streamed.items() if file.store.side == side}
        return _assembled(files, streamed=streamed)

    def without(self, names: Iterable[str], rule: str) -> "SideFiles":
        """With these files left behind by this rule."""
        left = dict.fromkeys(names, rule)
        files = {name: file for name, file in self._files.items() if name not in left}
        unsorted = {name: file for name, file in self.unsorted.items() if name not in left}
        return _assembled(files, left=self._left | left, unsorted=unsorted, streamed=self.streamed)

    def without_unsorted(self, names: Iterable[str]) -> "SideFiles":
        """Without files that are accounted for elsewhere, such as the model's own weights."""
        accounted = set(names)
        result = copy.copy(self)
        result.unsorted = {name: file for name, file in self.unsorted.items() if name not in accounted}
        return result

    def sorted_as(self, streamed: Mapping[str, Carried], left: Mapping[str, str]) -> "SideFiles":
        """With just these files streamed, these as well left behind, and none unsorted."""
        result = _assembled(self._files, left={**self._left, **left}, streamed=streamed)
        result._vouched = self._vouched
        return result

    def with_made(self, files: Mapping[str, bytes]) -> "SideFiles":
        return self | SideFiles(made=files)

    def vouched_by(self, folder: "SideFiles") -> "SideFiles":
        """For weights that are quantised as that folder's are. Its files that say how go on, whatever the config."""
        current = folder.only(filter(_OF_A_QUANTISATION.fullmatch, folder))
        stale = [name for name in self if _OF_A_QUANTISATION.fullmatch(name) and name not in current]
        result = self.without(stale, OTHER_QUANTISATION) | current
        result._vouched = frozenset(current)
        return result

    def unvouched(self) -> "SideFiles":
        """For weights that are not as they were."""
        return self.without(self._vouched, OTHER_QUANTISATION)

    def parsed(self, name: str, parse: Callable[[bytes], Parsed]) -> Parsed:
        """What this function makes of a file. The result is kept and shared, so it must not be changed."""
        file = self._files[name]
        if parse not in file.parsed:
            file.parsed[parse] = parse(file.data)
        result: Parsed = file.parsed[parse]
        return result

    def document(self, name: str) -> dict[str, Any] | None:
        """The JSON object in a file, or None if there is no such file."""
        if name not in self:
            return None
        origin = self._files[name].origin
        where = name if origin is None else origin.store.name(origin.path)
        return json_object(self[name], where)

    def config(self) -> dict[str, Any] | None:
        if CONFIG in self.unsorted:
            raise InputError(f"{CONFIG} is past the limit of {MAX_SIZE >> 20} MiB. Use the original one.")
        return self.document(CONFIG)

    def origins(self) -> list[Carried]:
        """Where each file lies that was not made."""
        stored = [file.origin for file in self._files.values() if file.origin is not None]
        return [*stored, *self.streamed.values()]

    def left(self, config: Mapping[str, Any]) -> dict[str, list[str]]:
        """The files that each rule keeps out of a target with this config."""
        by_rule: dict[str, list[str]] = {}
        for name, rule in sorted(self._fitting(config)._left.items()):
            by_rule.setdefault(rule, []).append(name)
        return by_rule

    def with_config(self, config: Mapping[str, Any]) -> dict[str, SmallFile]:
        """Every file that fits this config, byte for byte. config.json is written afresh only if it differs."""
        files = {name: self._files[name].content for name in self._fitting(config)}
        files |= self.streamed
        if config:
            files[CONFIG] = self[CONFIG] if self.config() == config else json_bytes(config)
        return files

    def _fitting(self, config: Mapping[str, Any]) -> "SideFiles":
        beside = self.config() or {}
        unfit = [name for name in self if name not in self._vouched and _of_another_quantisation(name, beside, config)]
        return self.without(unfit, OTHER_QUANTISATION)


def _assembled(
    files: dict[str, _SideFile],
    left: Mapping[str, str] | None = None,
    unsorted: Mapping[str, Carried] | None = None,
    streamed: Mapping[str, Carried] | None = None,
) -> SideFiles:
    """Side files from their parts. A file that is read whole is not streamed, and one that goes on is not left."""
    result = SideFiles(unsorted=unsorted)
    result._files = files
    for name, file in (streamed or {}).items():
        if name not in files:
            result.streamed[name] = file
    for name, rule in (left or {}).items():
        if name not in files and name not in result.streamed:
            result._left[name] = rule
    return result
