"""The config, tokenizer and other small files that travel with a model."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from reshard.containers.documents import json_bytes, json_object
from reshard.storage import FileInfo, Store

CONFIG = "config.json"
MANIFEST = "reshard.json"
_NOT_OF_THE_MODEL = (MANIFEST, "latest_checkpointed_iteration.txt")  # ms-swift leaves a tracker beside its export
MAX_SIZE = 256 << 20
_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|onnx_data|h5|msgpack|ot|distcp)(\.index\.json)?$")


@dataclass(frozen=True)
class Carried:
    """A file that a target takes as it is. It is read only when it is written."""

    store: Store
    path: str
    info: FileInfo

    def __len__(self) -> int:
        return self.info.size

    def __bytes__(self) -> bytes:
        return bytes(self.store.read(self.path, 0, *self.info))


SmallFile = bytes | Carried


class SideFiles(Mapping[str, bytes]):
    """Files by their Hugging Face names, read when first asked for."""

    def __init__(
        self, places: Mapping[str, tuple[Store, str, FileInfo]] | None = None, read: Mapping[str, bytes] | None = None
    ) -> None:
        self._places = dict(places or {})
        self._read = dict(read or {})

    @classmethod
    def among(cls, store: Store, files: Mapping[str, FileInfo], folder: str = "") -> "SideFiles":
        """Everything in the folder but weights, hidden files, and subfolders that hold other weights."""
        inside = {path.removeprefix(folder): path for path in files if path.startswith(folder)}
        other_models = {name.split("/")[0] for name in inside if "/" in name and _WEIGHTS.search(name)}
        return cls(
            {
                name: (store, path, files[path])
                for name, path in sorted(inside.items())
                if not (_WEIGHTS.search(name) or name in _NOT_OF_THE_MODEL or name.split("/")[0] in other_models)
                and not any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))
                and files[path].size <= MAX_SIZE
            }
        )

    def __getitem__(self, name: str) -> bytes:
        if name not in self._read:
            self._read[name] = bytes(Carried(*self._places[name]))
        return self._read[name]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __or__(self, other: "SideFiles") -> "SideFiles":
        kept = {name: data for name, data in self._read.items() if name not in other}
        return SideFiles(self._places | other._places, kept | other._read)

    def config(self) -> dict[str, Any] | None:
        if CONFIG not in self:
            return None
        store, path, _ = self._places[CONFIG]
        return json_object(self[CONFIG], store.name(path))

    def origins(self) -> list[Carried]:
        return [Carried(*place) for place in self._places.values()]

    def with_config(self, config: Mapping[str, Any]) -> dict[str, SmallFile]:
        """Every file, byte for byte. config.json is written afresh only if it no longer says the same."""
        files: dict[str, SmallFile] = {name: Carried(*place) for name, place in self._places.items()}
        return files | {CONFIG: self[CONFIG] if self.config() == config else json_bytes(config)}
