"""Cut the parameters of a torch_dist target into chunks, each within one of its ranks."""

import functools
import math
from typing import NamedTuple

from reshard.checkpoint.target import Contents, Directory, OutArray, WriteOptions, mixed
from reshard.containers import dcp
from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.formats.megatron.params import Param
from reshard.formats.megatron.torch_dist import keyed
from reshard.formats.megatron.torch_dist.shards import ITEM_OVERHEAD, ChunkFiles, bands, item_frame
from reshard.formats.megatron.torch_dist.slots import Slot
from reshard.model import Shape, matrix
from reshard.pieces import PADDING, Box, Piece

LEAST_CUT = 1 << 20  # bytes. No --max-shard-size has a parameter cut finer, since the index grows with its chunks


class _Item(NamedTuple):
    """A chunk of every slot of one key."""

    room: int  # to make before it, for itself and its siblings
    corner: Shape  # after the stacked axes
    shape: Shape
    geometry: list[Piece]
    others: tuple[str, ...]  # the tensors in it besides the parameter's first
    head: bytes
    size: int
    directory: Directory


class _PackedKey(NamedTuple):
    name: str
    whole: dcp.Chunked
    items: list[_Item]


class Packer:
    """Cuts each parameter into chunks, and lists its keys in the index."""

    def __init__(self, contents: Contents, writing: WriteOptions, spec: str) -> None:
        self._contents = contents
        self.limit = min(writing.parts.largest, max(writing.max_shard_size, LEAST_CUT))
        self._spec = spec
        self.index = dcp.Index({}, {})
        self.shards = ChunkFiles(writing.parts, writing.max_shard_size)
        self._keys: dict[tuple[str, Param], _PackedKey] = {}

    def add(self, slot: Slot) -> None:
        tensors = self._contents.tensors
        logical = slot.logical
        dtype = tensors[logical + slot.param.strips[0].tensor].dtype
        key = self._keys.get((slot.prefix, slot.param))
        if key is None:
            key = self._key(slot, dtype)
            self._keys[slot.prefix, slot.param] = key
        if key.whole.dtype != dtype:
            raise InputError(f"{key.name} would stack {key.whole.dtype} with {dtype}. Choose one type with --dtype.")
        for room, corner, shape, geometry, others, head, size, directory in key.items:
            for name in others:
                if tensors[logical + name].dtype != dtype:
                    raise mixed(key.name, {dtype, tensors[logical + name].dtype})
            self.shards.make_room(room)
            array = OutArray(dtype, size, geometry, logical)
            self.shards.add(key.whole, slot.position + corner, shape, (head, array, directory))

    def _key(self, slot: Slot, dtype: str) -> _PackedKey:
        """What the slots of one key have in common is worked out for the first."""
        param = slot.param
        names = []
        if self._spec != "local":
            names.append(param.name)
        if self._spec != "te":
            names.append(param.local_key or param.name)
        keys = [slot.prefix + name for name in names]
        whole = self.index.tensors.setdefault(keys[0], dcp.Chunked(dtype, slot.axes + param.shape, []))
        self.index.tensors.update(dict.fromkeys(keys, whole))  # the other spec's name points at the same bytes
        split = param.local_parallel and self._spec != "te" and param.shape[0] % slot.ranks == 0
        items = []
        for room, bundle in _bundles(param.local if split else param, slot.ranks, SIZE[dtype], self.limit):
            items.append(_item(slot, dtype, bundle[0], room))
            items += [_item(slot, dtype, window, room=0) for window in bundle[1:]]
        if sum(item.room for item in items) > self.limit:
            # It starts a part of its own, so that one unit can take all its parts with no other parameter's.
            items[0] = items[0]._replace(room=self.limit)
        return _PackedKey(keys[0], whole, items)

    def add_keyed(self, key: str, name: str, whole: Shape) -> None:
        """Add a tensor that no block knows, or its state. `name` is the logical one."""
        dtype = self._contents.tensors[name].dtype
        tensor = dcp.Chunked(dtype, whole, [])
        self.index.tensors[key] = tensor
        for offsets, shape in keyed.chunks(whole, (self.limit - ITEM_OVERHEAD) // SIZE[dtype]):
            array = self._contents.array(key, shape, keyed.pieces(name, whole, offsets, shape))
            self.shards.make_room(array.size + ITEM_OVERHEAD)
            head, directory = item_frame(dtype, shape, array.size)
            self.shards.add(tensor, offsets, shape, (head, array, directory))


def _item(slot: Slot, dtype: str, window: Box, room: int) -> _Item:
    param = slot.param
    inner = window.shape if len(param.shape) == 2 else (window.shape[0], *param.shape[1:])
    if param.scalar:
        inner = ()
    shape = (1,) * len(slot.axes) + inner
    geometry = param.geometry([window])
    others = tuple(sorted({piece.tensor for piece in geometry} - {PADDING, param.strips[0].tensor}))
    corner = (window.top, window.left, 0, 0, 0)[: len(param.shape)]
    size = math.prod(shape) * SIZE[dtype]
    head, directory = item_frame(dtype, shape, size)
    return _Item(room, corner, shape, geometry, others, head, size, directory)


@functools.lru_cache(1024)
def _bundles(param: Param, ranks: int, element: int, limit: int) -> list[tuple[int, list[Box]]]:
    """The chunks, in groups that draw on the same source rows and so belong in one part, with each group's size."""
    rows, columns = matrix(param.shape)
    windows = sorted({window for rank in range(ranks) for window in param.windows(rank, ranks)})
    room = limit - ITEM_OVERHEAD * len(windows)
    if rows * columns * element <= room:
        groups = [windows]
    else:
        most = max(room // (columns * element), 1)
        siblings = [windows] if param.parallel == "row" else [[window] for window in windows]
        groups = []
        for group in siblings:
            for top, bottom in bands(group[0].top, group[0].bottom, most):
                groups.append([box._replace(top=top, bottom=bottom) for box in group])
    return [(sum(box.size * element + ITEM_OVERHEAD for box in group), group) for group in groups]
