"""Megatron's and torch's own torch_dist loaders, reading from any store and running nothing that a pickle names."""

import contextlib
import dataclasses
import io
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.strategies import torch as strategy
from torch.distributed._shard.sharded_tensor import api as sharded_tensor
from torch.distributed._shard.sharding_spec import api as sharding_spec
from torch.distributed.checkpoint import CheckpointException, FileSystemReader, filesystem, metadata, planner_helpers

from reshard.containers import dcp, unpickle
from reshard.containers.megatron_state import COMMON
from reshard.errors import ReshardError
from reshard.forward.rank.runner import LoadError, replacing
from reshard.storage import FileInfo, Reader

MARKER = "metadata.json"
MANY_CHUNKS = 64  # with fewer, torch finds a shard's chunks quickly by itself
_INDEX_CLASSES = (
    *(metadata.Metadata, metadata.MetadataIndex, metadata.TensorProperties, metadata._MEM_FORMAT_ENCODING),
    *(metadata.TensorStorageMetadata, metadata.BytesStorageMetadata, metadata.ChunkStorageMetadata),
    *(filesystem._StorageInfo, torch.Size, torch.serialization._get_layout),
)
_ALLOWED = {f"{value.__module__}.{value.__name__}": value for value in _INDEX_CLASSES}
_ALLOWED["megatron.core.dist_checkpointing.strategies.torch.MCoreMetadata"] = metadata.Metadata


def load(store: Reader, files: Mapping[str, FileInfo], chunks: list[Any], requests: list[dict[str, Any]]) -> None:
    """Load each chunk with what its request names. Every rank must call this.

    Stored _extra_state is left unread, since Transformer Engine would unpickle it.
    """
    state = {}
    for number, request in enumerate(requests):
        tensors = {name: value for name, value in request.items() if not isinstance(value, ShardedObject)}
        state[f"model{number}"] = tensors
    reader = _StoreFileReader(store, files)
    with (
        tempfile.TemporaryDirectory() as folder,
        replacing(strategy, "_get_filesystem_reader", lambda *_, **__: reader),
        replacing(planner_helpers, "create_read_items_for_chunk_list", _read_items),
        # Megatron checks its own requests for overlap. torch does so again, pair by pair, for most of a load's time.
        replacing(sharded_tensor, "validate_non_overlapping_shards_metadata", lambda shards: None),
        replacing(sharding_spec, "validate_non_overlapping_shards_metadata", lambda shards: None),
    ):
        # Megatron looks for its marker and the common state in a local folder.
        if MARKER in files:
            Path(folder, MARKER).write_bytes(store.read(MARKER, 0, *files[MARKER]))
        torch.save({}, Path(folder, COMMON))
        try:
            loaded = dist_checkpointing.load(state, folder)
            for number, chunk in enumerate(chunks):
                extra = {name: value for name, value in chunk.state_dict().items() if name.endswith("_extra_state")}
                chunk.load_state_dict(extra | loaded.pop(f"model{number}"), strict=True)
        except CheckpointException as error:  # every rank is told of every rank's failure
            cause, _ = next(iter(error.failures.values()))
            if isinstance(cause, ReshardError):
                raise cause from None
            raise LoadError(f"Megatron's loader fails with {type(cause).__name__}: {str(cause)[:300]}") from None
        except (CheckpointingException, TypeError, ValueError) as error:
            reason = str(error).replace(folder, store.url)[:300]
            raise LoadError(f"Megatron's loader fails with {type(error).__name__}: {reason}") from error


def _read_items(
    key: str, stored: Any, wanted: list[Any], real: Any = planner_helpers.create_read_items_for_chunk_list
) -> list[Any]:
    """Plan reads with torch's own function, showing it only the chunks that touch each shard. It tries every pair."""
    if len(stored.chunks) < MANY_CHUNKS or not stored.size:
        return list(real(key, stored, wanted))
    starts = np.array([chunk.offsets for chunk in stored.chunks])
    ends = starts + np.array([chunk.sizes for chunk in stored.chunks])
    items = []
    for number, shard in enumerate(wanted):
        overlaps = (starts < np.add(shard.offsets, shard.sizes)) & (ends > shard.offsets)
        touching = [stored.chunks[index] for index in np.flatnonzero(overlaps.all(1))]
        for item in real(key, dataclasses.replace(stored, chunks=touching), [shard]):
            items.append(dataclasses.replace(item, dest_index=metadata.MetadataIndex(key, shard.offsets, number)))
    return items


class _IndexObjects:
    """Builds torch's own records from the pickle. Whatever else it names becomes None."""

    def named(self, dotted: str) -> Any:
        value = vars(torch).get(dotted.removeprefix("torch."))
        return value if isinstance(value, torch.dtype) else _ALLOWED.get(dotted)

    def called(self, function: Any, args: tuple[Any, ...]) -> Any:
        if isinstance(function, type) and dataclasses.is_dataclass(function):
            return object.__new__(function)
        return function(*args) if function in _INDEX_CLASSES else None

    def built(self, instance: Any, state: Any) -> None:
        if type(instance) is metadata.TensorProperties and isinstance(state, tuple):
            instance.__setstate__(state)
        elif type(instance) in _INDEX_CLASSES and dataclasses.is_dataclass(instance):
            for field in dataclasses.fields(instance):
                if field.name in state:
                    vars(instance)[field.name] = state[field.name]

    def persistent(self, pid: Any) -> None:
        return None


class _StoreFileReader(FileSystemReader):  # type: ignore[misc]
    """torch's reader, which opens each chunk with torch.load(weights_only=True)."""

    def __init__(self, store: Reader, files: Mapping[str, FileInfo]) -> None:
        super().__init__(".")
        self._store = store
        self._files = files
        self.fs = self  # torch calls concat_path and create_stream on it
        self._index: Any = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        if self._index is None:
            pickled = self._store.read(dcp.INDEX, 0, *self._files[dcp.INDEX])
            self._index = unpickle.interpret(bytes(pickled), _IndexObjects())
        return self._index

    def concat_path(self, folder: Any, path: str) -> str:
        return path

    @contextlib.contextmanager
    def create_stream(self, path: str, mode: str) -> Iterator[str]:
        yield path

    def _slice_file(self, path: str, item: Any) -> io.BytesIO:
        return io.BytesIO(self._store.read(path, item.offset, item.length, self._files[path].version))
