"""Pack a torch_dist checkpoint's chunks into parts, and those into files.

A chunk is a zip with its own CRC. No chunk spans two parts, so every part can be written by itself and in any order.
"""

import functools
import itertools
from dataclasses import dataclass, field

from reshard.checkpoint.target import Directory, Extent, FileSection, OutArray, OutFile, PartLimits
from reshard.containers import dcp, pickler, torchzip
from reshard.containers.blob import Blob
from reshard.model import Shape
from reshard.pieces import new

# A file is read back once it is finished. With this many, most are read while others are still being written.
LEAST_FILES = 16
ITEM_OVERHEAD = 2048
_REPEATED = 0  # in place of a chunk's length: it has the bytes of the one before


@dataclass(slots=True)
class _ChunkRun:
    size: int = 0
    extents: list[Extent] = field(default_factory=list)
    chunks: list[tuple[dcp.Chunked, Shape, Shape, int]] = field(default_factory=list)  # with offsets, shape and length


class ChunkFiles:
    """Takes chunks in the order of the source's bytes, and gives the files that hold them."""

    def __init__(self, limits: PartLimits, max_shard_size: int) -> None:
        self._limits = limits
        self._max_shard_size = max_shard_size
        self._part_size = min(limits.largest, max_shard_size)
        self._parts: list[_ChunkRun] = []

    def make_room(self, size: int) -> None:
        """Start another part, unless this many bytes fit in the last."""
        if not self._parts or (size and self._parts[-1].size + size > self._part_size):
            self._parts.append(_ChunkRun())

    def add(self, tensor: dcp.Chunked, offsets: Shape, shape: Shape, item: tuple[bytes, OutArray, Directory]) -> None:
        """Put a chunk in the last part. Its tensor lists it once `files` has given it a place."""
        head, array, directory = item
        length = len(head) + array.size + len(directory.data)
        part = self._parts[-1]
        part.size += length
        part.extents += item
        part.chunks.append((tensor, offsets, shape, length))

    def repeat(self, tensor: dcp.Chunked, offsets: Shape) -> None:
        """List the last chunk at a further place too. Its bytes are written once."""
        self._parts[-1].chunks.append((tensor, offsets, (), _REPEATED))

    def files(self) -> list[OutFile]:
        """Lay the files out, and list each chunk in its tensor."""
        groups = enumerate(self._by_file())
        return [_file(f"__{number}_0.distcp", self._with_small_joined(parts)) for number, parts in groups]

    def _by_file(self) -> list[list[_ChunkRun]]:
        most_parts = min(len(self._parts) // LEAST_FILES, self._limits.per_file)
        groups: list[list[_ChunkRun]] = []
        size = 0
        for part in self._parts:
            if not groups or size + part.size > self._max_shard_size or len(groups[-1]) >= most_parts:
                groups.append([])
                size = 0
            groups[-1].append(part)
            size += part.size
        return groups

    def _with_small_joined(self, parts: list[_ChunkRun]) -> list[_ChunkRun]:
        """A file's parts. Those that are too small for a store are joined, and what is left of them goes last."""
        joined = []
        rest = _ChunkRun()
        for part in parts:
            if part.size >= self._limits.smallest:
                joined.append(part)
                continue
            rest = _ChunkRun(rest.size + part.size, rest.extents + part.extents, rest.chunks + part.chunks)
            if rest.size >= self._limits.smallest:
                joined.append(rest)
                rest = _ChunkRun()
        return [*joined, rest] if rest.size else joined


def _file(path: str, parts: list[_ChunkRun]) -> OutFile:
    offset = 0
    for part in parts:
        for tensor, offsets, shape, length in part.chunks:
            if length != _REPEATED:
                blob = new(Blob, (path, offset, length, tensor.dtype, shape, None, False, None))  # `new` is for speed
            tensor.chunks.append(new(dcp.Chunk, (offsets, blob)))
            offset += length
    sections = [FileSection((path, number), part.extents) for number, part in enumerate(parts)]
    return OutFile(path, sections, precut=True)


def bands(top: int, bottom: int, most: int) -> list[tuple[int, int]]:
    """Runs of at most this many rows. A sliver is evened out with the run before: a store takes no small part."""
    edges = [*range(top, bottom, most), bottom]
    if len(edges) > 2 and bottom - edges[-2] < most // 3:
        edges[-2] = (edges[-3] + bottom) // 2
    return list(itertools.pairwise(edges))


@functools.lru_cache(1024)
def item_frame(dtype: str, shape: Shape, size: int) -> tuple[bytes, Directory]:
    frame = torchzip.frame(pickler.tensor("0", dtype, shape), [size])
    return frame.before[0], Directory(frame.tail, frame.crc_at)
