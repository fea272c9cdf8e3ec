"""Megatron's own `dist_checkpointing.load`, on some boxes at a time, and from any store.

Stored _extra_state and the common state are left unread, since Megatron and Transformer Engine would unpickle them.
"""

import contextlib
import dataclasses
import functools
import io
import math
import operator
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies import torch as strategy
from torch.distributed.checkpoint import CheckpointException, FileSystemReader, LoadPlan, metadata

from reshard.containers import torchzip
from reshard.containers.blob import Blob
from reshard.containers.items import locate_item
from reshard.containers.megatron_state import COMMON
from reshard.dtypes import SIZE
from reshard.errors import ReshardError
from reshard.forward.rank import cpu
from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.mcore.index import TorchIndex
from reshard.forward.rank.runner import replacing
from reshard.forward.rank.tensors import Tensor, box_extents, box_span
from reshard.storage import FileInfo, Reader

MARKER = "metadata.json"


class WantedBox(NamedTuple):
    """A box of a stored tensor that Megatron asks for, and where its values are to go."""

    key: str
    corner: tuple[int, ...]
    data: Tensor  # with as many axes as the stored tensor
    request: Any  # Megatron's ShardedTensor, of which it is all or some rows


class _ChunkPart(NamedTuple):
    """What one chunk holds of a box."""

    chunk: Any
    corner: list[int]  # in the chunk
    shape: list[int]


class MegatronLoader:
    def __init__(self, store: Reader, files: Mapping[str, FileInfo]) -> None:
        self._store = store
        self._index = TorchIndex(store, files)
        self.tensors = self._index.tensors
        self.objects = self._index.objects
        common = io.BytesIO()
        torch.save({}, common)
        self._local_files = {COMMON: common.getvalue()}  # Megatron looks for these in a local folder
        if MARKER in files:
            self._local_files[MARKER] = bytes(store.read(MARKER, 0, *files[MARKER]))

    def refusal(self, requests: Sequence[Any]) -> str | None:
        """Why Megatron would not load all ranks' requests, by its checks of them and of the whole index.

        Every rank must call this. No weight is read.
        """
        return self._call(requests, sharded_strategy=_IndexOnly(self._index.metadata))

    def extents(self, box: WantedBox) -> list[Extent]:
        extents = []
        for chunk, corner, shape in self._overlaps(box):
            extents += box_extents(self._index.blob(box.key, chunk.offsets, chunk.sizes), corner, shape)
        return extents

    def prepare(self, box: WantedBox) -> str | None:
        """Make a hole in a box show, since Megatron would leave it as it was. Says so if there is one."""
        stored = box.data
        if box.request.allow_shape_mismatch:  # rows beyond those stored only pad the vocabulary
            stored = stored[: max(0, self.tensors[box.key].shape[0] - box.corner[0])]
        overlaps = self._overlaps(box)
        covered = sum(math.prod(overlap.shape) for overlap in overlaps)
        if len(overlaps) > 1 or covered != stored.numel():  # an overlap of chunks may make up the count
            stored.fill_(torch.nan)
        if covered != stored.numel():
            return f"The chunks of {box.key!r} give {covered} of the {stored.numel()} elements from {list(box.corner)}."
        return None

    def load(self, boxes: Sequence[WantedBox]) -> str | None:
        """Fill the boxes, on this rank alone. Returns why Megatron would not."""
        # torch tries every chunk of a key for each box, so it is shown only those that touch one.
        touched: dict[str, dict[Any, Any]] = {box.key: {} for box in boxes}
        for box in boxes:
            touched[box.key] |= {overlap.chunk.offsets: overlap.chunk for overlap in self._overlaps(box)}
        whole = self._index.metadata
        entries = {
            key: dataclasses.replace(whole.state_dict_metadata[key], chunks=list(chunks.values()))
            for key, chunks in touched.items()
        }
        reader = _StoreFileReader(self._store, self._index, metadata.Metadata(entries, storage_data=whole.storage_data))
        alone = functools.partial(strategy.checkpoint.load_state_dict, no_dist=True)  # as 0.21 loads by itself
        with (
            replacing(strategy, "_get_filesystem_reader", lambda *args, **kwargs: reader),
            replacing(strategy.checkpoint, "load_state_dict", alone),
            cpu.unpretended(),
        ):
            refusal = self._call([_request(box) for box in boxes], validate_access_integrity=False)
        if refusal:
            for box in boxes:
                box.data.zero_()
        return refusal

    def _call(self, requests: Sequence[Any], **options: Any) -> str | None:
        state = {str(number): request for number, request in enumerate(requests)}
        with tempfile.TemporaryDirectory() as folder:
            for name, data in self._local_files.items():
                Path(folder, name).write_bytes(data)
            try:
                dist_checkpointing.load(state, folder, **options)
                return None
            except CheckpointException as error:
                cause, _ = next(iter(error.failures.values()))
            except (CheckpointingException, KeyError, TypeError, ValueError) as error:
                cause = error
        if isinstance(cause, ReshardError):
            raise cause
        reason = str(cause).replace(folder, self._store.url)[:300]
        return f"Megatron's loader fails with {type(cause).__name__}: {reason}"

    def _overlaps(self, box: WantedBox) -> list[_ChunkPart]:
        overlaps = []
        ends = list(map(operator.add, box.corner, box.data.shape))
        for chunk in self._index.chunks(box.key, box.corner[: box.request.prepend_axis_num]):
            lows = list(map(max, box.corner, chunk.offsets))
            highs = map(min, ends, map(operator.add, chunk.offsets, chunk.sizes))
            shape = list(map(operator.sub, highs, lows))
            if min(shape, default=1) > 0:
                overlaps.append(_ChunkPart(chunk, list(map(operator.sub, lows, chunk.offsets)), shape))
        return overlaps


def _request(box: WantedBox) -> Any:
    """A box in Megatron's form for an uneven shard. For a regular one it would list every other rank's shards too."""
    return ShardedTensor(
        key=box.key,
        data=box.data,
        dtype=box.data.dtype,
        local_shape=tuple(box.data.shape),
        global_shape=box.request.global_shape,
        global_offset=box.corner,
        axis_fragmentations=None,
        allow_shape_mismatch=box.request.allow_shape_mismatch,
    )


class _IndexOnly(strategy.TorchDistLoadShardedStrategy):  # type: ignore[misc]
    """Megatron's strategy, as far as it goes before it reads a chunk."""

    def __init__(self, index: Any) -> None:
        super().__init__()
        self._index = index

    def load(self, requests: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        exact = [request for request in requests.values() if not request.allow_shape_mismatch]
        strategy.MCoreLoadPlanner()._validate_global_shapes(self._index, exact)
        return {}


class _StoreFileReader(FileSystemReader):  # type: ignore[misc]
    """torch's reader, which opens each chunk with torch.load(weights_only=True)."""

    def __init__(self, store: Reader, index: TorchIndex, shown: Any) -> None:
        super().__init__(".")
        self._store = store
        self._index = index
        self._shown = shown
        self.fs = self  # torch calls concat_path and create_stream on it
        self._chunk: _ChunkFile

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._shown

    def read_data(self, plan: Any, planner: Any) -> Any:
        shapes = {
            (key, chunk.offsets): chunk.sizes
            for key, entry in self._shown.state_dict_metadata.items()
            for chunk in entry.chunks
        }
        for item in plan.items:
            key = item.storage_index.fqn
            offsets = item.storage_index.offset
            blob = self._index.blob(key, offsets, shapes[key, offsets])
            self._chunk = _ChunkFile(self._store, blob, *box_span(blob.shape, item.storage_offsets, item.lengths))
            super().read_data(LoadPlan([item]), planner)
        return super().read_data(LoadPlan([]), planner)

    def concat_path(self, folder: Any, path: str) -> str:
        return path

    @contextlib.contextmanager
    def create_stream(self, path: str, mode: str) -> Iterator[str]:
        yield path

    def _slice_file(self, path: str, place: Any) -> "_ChunkFile":
        return self._chunk


class _ChunkFile(io.RawIOBase):
    """A chunk's zip, of whose elements only those from `start` to `stop` are fetched.

    A chunk may be a whole table. torch makes room for all of it, and never touches the rest.
    """

    def __init__(self, store: Reader, blob: Blob, start: int, stop: int) -> None:
        self._store = store
        self._blob = blob
        self._position = 0
        # The zip's small records are at its two ends, and torch reads them a few bytes at a time.
        size = min(blob.length, torchzip.ITEM_HEAD)
        self._ends = {at: store.read(blob.path, blob.offset + at, size, blob.version) for at in {0, blob.length - size}}
        self._elements = range(0)
        self._wanted = range(0)
        if stop - start < math.prod(blob.shape):
            located = locate_item(blob, self._ends[0], store.name(blob.path))
            if located.strides is None:
                first = located.offset - blob.offset
                self._elements = range(first, first + located.length)
                self._wanted = self._elements[start * SIZE[blob.dtype] : stop * SIZE[blob.dtype]]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._blob.length}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        view = memoryview(buffer)[: max(0, self._blob.length - start)]
        self._position += len(view)
        for at, data in self._ends.items():
            if at <= start and self._position <= at + len(data):
                view[:] = data[start - at : self._position - at]
                return len(view)
        part = range(start, self._position)
        if self._elements and start <= self._elements.start and self._elements.stop <= self._position:
            part = self._wanted
        target = view[part.start - start : part.stop - start]
        self._store.read_into(self._blob.path, self._blob.offset + part.start, target, self._blob.version)
        return len(view)
