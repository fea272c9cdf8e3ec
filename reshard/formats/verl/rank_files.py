"""Lay out the model's and the optimizer's file of each rank."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from reshard.checkpoint.target import Contents, Directory, Extent, FileSection, OutArray, OutFile, mixed
from reshard.containers import pickler, torchzip
from reshard.containers.dtensor_writer import DTensorPickler, Mesh, for_rank, rows_of
from reshard.dtypes import SIZE
from reshard.formats.trainers.state import in_role
from reshard.formats.trainers.torch_state import MOMENTS, STEP
from reshard.formats.verl import flat
from reshard.formats.verl.model import StateDictItem
from reshard.pieces import PADDING, Box, Piece, Shape


class LocalShard(NamedTuple):
    """What one rank holds of one of the model's items, or of one of the optimizer's parameters."""

    item: StateDictItem  # in a flat parameter, the first
    shape: Shape
    pieces: list[Piece]
    is_dtensor: bool = False


class TrainedShard(NamedTuple):
    number: int  # the parameter's, in the optimizer
    step: int
    shard: LocalShard


def whole(item: StateDictItem) -> LocalShard:
    return LocalShard(item, item.shape, item.pieces)


def by_rows(item: StateDictItem, shard: int, shards: int) -> LocalShard:
    rows = rows_of(item.shape, shard, shards)
    width = item.size // item.shape[0]
    pieces = list(item.between(rows.start * width, rows.stop * width)) if rows else []
    return LocalShard(item, (len(rows), *item.shape[1:]), pieces, is_dtensor=True)


def of_flat(parameter: flat.FlatParameter, shard: int, shards: int) -> LocalShard:
    size = parameter.shard_size(shards)
    pieces: list[Piece] = []
    filled = 0
    for share in parameter.shares(shard, shards):
        pieces += share.parameter.between(share.start, share.stop, share.at)
        filled += share.stop - share.start
    if pieces and filled < size:
        pieces.append(Piece(PADDING, Box.whole(size - filled, 1), filled, 1, 1))
    return LocalShard(parameter.members[0].parameter, (size,), pieces)


class _Records:
    """The storages of one rank's file."""

    def __init__(self) -> None:
        self.arrays: list[OutArray] = []
        self.constants: list[tuple[str, bytes]] = []

    def array(self, array: OutArray) -> str:
        """Its key in the archive. One with no pieces is empty, or all padding."""
        if not array.geometry:
            return self.constant(bytes(array.size))
        self.arrays.append(array)
        return str(len(self.arrays) - 1)

    def constant(self, data: bytes) -> str:
        key = f"constant{len(self.constants)}"
        self.constants.append((key, data))
        return key


class _LocalTensor(NamedTuple):
    record: str
    dtype: str
    shape: Shape
    whole_shape: Shape | None = None  # of a DTensor


class RankFiles:
    """Ranks whose shards have the same shapes share their pickle, but for their place in the mesh."""

    def __init__(self, contents: Contents, mesh: Mesh) -> None:
        self._contents = contents
        self._mesh = mesh
        self._dtensors = DTensorPickler(mesh)
        self._dtypes: dict[tuple[StateDictItem, str], str] = {}
        self._pickles: dict[object, bytes] = {}
        self._headers: dict[bytes, bytes] = {}  # so that equal ones are held once

    def model(self, paths: Sequence[str], shards_of: Callable[[int], list[LocalShard]]) -> Iterator[OutFile]:
        for shard in range(self._mesh.fsdp_size):
            records = _Records()
            tensors: dict[str, _LocalTensor] = {}
            by_first_piece: dict[Piece, _LocalTensor] = {}
            for local in shards_of(shard):
                first = local.item.pieces[0]
                if not local.item.is_alias:
                    by_first_piece[first] = self._stored(local, "", records)
                tensors[local.item.key] = by_first_piece[first]
            likeness = tuple(tensors.values())
            if likeness not in self._pickles:
                self._pickles[likeness] = pickler.dumps(self._all_pickled(tensors))
            yield from self._files(paths, shard, self._pickles[likeness], records)

    def optimizer(
        self, paths: Sequence[str], group: Mapping[str, Any], shards_of: Callable[[int], list[TrainedShard]]
    ) -> Iterator[OutFile]:
        for shard in range(self._mesh.fsdp_size):
            records = _Records()
            state: dict[int, dict[str, _LocalTensor]] = {}
            for number, step, local in shards_of(shard):
                # Adam adds to each parameter's step in place, so no two may share a storage.
                state[number] = {STEP: _LocalTensor(records.constant(struct.pack("<f", step)), "fp32", ())}
                state[number] |= {name: self._stored(local, role, records) for name, role in MOMENTS.items()}
            likeness = tuple((number, *tensors.values()) for number, tensors in state.items())
            if likeness not in self._pickles:
                pickled = {number: self._all_pickled(tensors) for number, tensors in state.items()}
                self._pickles[likeness] = pickler.dumps({"state": pickled, "param_groups": [dict(group)]})
            yield from self._files(paths, shard, self._pickles[likeness], records)

    def _stored(self, local: LocalShard, role: str, records: _Records) -> _LocalTensor:
        dtype = self._dtype(local.item, role)
        pieces = local.pieces
        if role:
            pieces = [piece if piece.tensor == PADDING else in_role([piece], role)[0] for piece in pieces]
        if pieces:
            array = self._contents.array(local.item.key, local.shape, pieces)
        else:
            array = OutArray(dtype, math.prod(local.shape) * SIZE[dtype], [])
        if array.dtype != dtype:
            raise mixed(local.item.key, {array.dtype, dtype})
        return _LocalTensor(records.array(array), dtype, local.shape, local.item.shape if local.is_dtensor else None)

    def _dtype(self, item: StateDictItem, role: str) -> str:
        if (item, role) not in self._dtypes:
            self._dtypes[item, role] = self._contents.tensors[item.names[0] + role].dtype
        return self._dtypes[item, role]

    def _all_pickled(self, tensors: Mapping[str, _LocalTensor]) -> dict[str, pickler.Call]:
        return {key: self._pickled(tensor) for key, tensor in tensors.items()}

    def _pickled(self, tensor: _LocalTensor) -> pickler.Call:
        local = pickler.tensor(tensor.record, tensor.dtype, tensor.shape)
        if tensor.whole_shape is None:
            return local
        return self._dtensors.dtensor(local, tensor.dtype, tensor.whole_shape)

    def _files(self, paths: Sequence[str], shard: int, pickled: bytes, records: _Records) -> Iterator[OutFile]:
        """The file of each rank that holds this shard."""
        sizes = [array.size for array in records.arrays]
        for rank in range(shard, self._mesh.world_size, self._mesh.fsdp_size):
            frame = torchzip.frame_pickle(for_rank(pickled, self._mesh, rank), sizes, records.constants)
            extents: list[Extent] = []
            for header, array in zip(frame.before, records.arrays, strict=True):
                extents += self._headers.setdefault(header, header), array
            path = paths[rank]
            sections = [FileSection(path, extents)] if extents else []
            yield OutFile(path, [*sections, FileSection(path, [Directory(frame.tail, frame.crc_at)])])
