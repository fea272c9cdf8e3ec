"""A torch_dist index as torch's own records, built from the pickle without running anything that it names."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import filesystem, metadata

from reshard.containers import dcp
from reshard.containers.blob import Blob
from reshard.containers.pickle_opcodes import interpret
from reshard.dtypes import DTYPES
from reshard.errors import InputError
from reshard.forward.chunks import leading_places
from reshard.gc import gc_paused
from reshard.storage import FileInfo, Reader, safe_path

_CLASSES = (
    *(metadata.Metadata, metadata.MetadataIndex, metadata.TensorProperties, metadata._MEM_FORMAT_ENCODING),
    *(metadata.TensorStorageMetadata, metadata.BytesStorageMetadata, metadata.ChunkStorageMetadata),
    *(filesystem._StorageInfo, torch.Size, torch.serialization._get_layout),
)
_ALLOWED = {f"{value.__module__}.{value.__name__}": value for value in _CLASSES}
_ALLOWED["megatron.core.dist_checkpointing.strategies.torch.MCoreMetadata"] = metadata.Metadata
_FIELDS = {
    value: frozenset(field.name for field in dataclasses.fields(value))
    for value in _CLASSES
    if dataclasses.is_dataclass(value)
}
_DTYPE_NAMES = {f"torch.{dtype.torch}": name for name, dtype in DTYPES.items()}


class StoredTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class TorchIndex:
    def __init__(self, store: Reader, files: Mapping[str, FileInfo]) -> None:
        self._store = store
        self._files = files
        with gc_paused():
            self.metadata = interpret(bytes(store.read(dcp.INDEX, 0, *files[dcp.INDEX])), _TorchRecords())
        self.tensors: dict[str, StoredTensor] = {}
        self.objects: set[str] = set()
        for key, entry in self.metadata.state_dict_metadata.items():
            if isinstance(entry, metadata.TensorStorageMetadata):
                self.tensors[key] = StoredTensor(_DTYPE_NAMES[str(entry.properties.dtype)], tuple(entry.size))
            else:
                self.objects.add(key)
        # By a key and the number of its stacked axes, and then by a layer and an expert, the chunks that touch those.
        self._stacked: dict[tuple[str, int], dict[tuple[int, ...], list[Any]]] = {}

    def chunks(self, key: str, lead: Sequence[int]) -> list[Any]:
        """The chunks that touch this layer and expert. A stacked key can have a hundred thousand."""
        axes = len(lead)
        if (key, axes) not in self._stacked:
            by_place: dict[tuple[int, ...], list[Any]] = {}
            for chunk in self.metadata.state_dict_metadata[key].chunks:
                for place in leading_places(chunk.offsets, chunk.sizes, axes):
                    by_place.setdefault(place, []).append(chunk)
            self._stacked[key, axes] = by_place
        return self._stacked[key, axes].get(tuple(lead), [])

    def blob(self, key: str, offsets: Any, shape: Sequence[int]) -> Blob:
        """Where a chunk is stored."""
        place = self.metadata.storage_data[metadata.MetadataIndex(key, offsets)]
        path = place.relative_path
        if path not in self._files:
            safe_path(path, self._store.name(dcp.INDEX))
            raise InputError(f"{self._store.name(path)} is missing, and the index needs it. Copy the whole checkpoint.")
        dtype = self.tensors[key].dtype
        return Blob(path, place.offset, place.length, dtype, tuple(shape), item=True, version=self._files[path].version)


class _TorchRecords:
    """Builds torch's own records from the pickle. Whatever else it names becomes None."""

    def named(self, dotted: str) -> Any:
        value = vars(torch).get(dotted.removeprefix("torch."))
        return value if isinstance(value, torch.dtype) else _ALLOWED.get(dotted)

    def called(self, function: Any, args: tuple[Any, ...]) -> Any:
        if function not in _CLASSES:
            return None
        return object.__new__(function) if function in _FIELDS else function(*args)

    def built(self, instance: Any, state: Any) -> None:
        if type(instance) is metadata.TensorProperties and isinstance(state, tuple):
            instance.__setstate__(state)
        elif fields := _FIELDS.get(type(instance)):
            vars(instance).update({name: state[name] for name in fields.intersection(state)})

    def persistent(self, pid: Any) -> None:
        return None
