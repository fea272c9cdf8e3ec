"""Read what torch.save writes: an uncompressed zip with a pickle and one record for each storage."""

import functools
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from reshard.containers import unpickle
from reshard.containers.blob import Blob, LimitError, past_limit, row_major
from reshard.containers.documents import refuse_pointer
from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.storage import FileInfo, Store

LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END64 = struct.Struct("<4sQ2H2I4Q")
END = struct.Struct("<4s4H2IH")
ALIGNMENT = 64
HAS_DESCRIPTOR = 8
IN_ZIP64 = 0xFFFFFFFF
TAIL_READ = 1 << 16
MAX_INDEX = 1 << 28  # for the directory and for the pickle
ITEM_HEAD = 4096  # holds the header of any single-tensor archive

Read = Callable[[int, int], bytes | bytearray]


class Record(NamedTuple):
    offset: int
    size: int


class Archive(NamedTuple):
    """A torch.save file, with its tensors not yet read."""

    value: Any
    records: dict[str, Record]
    path: str
    name: str
    version: str | None

    def blob(self, tensor: unpickle.Tensor) -> Blob:
        record = self.records.get(f"data/{tensor.key}")
        if record is None:
            raise InputError(f"{self.name} lacks the storage {tensor.key!r}. Copy it again.")
        return _view(tensor, record, Blob(self.path, 0, 0, "", (), version=self.version), self.name)


def read_archive(store: Store, path: str, info: FileInfo, start: int = 0) -> Archive:
    """The archive that takes up info.size bytes from `start`. An empty version pins nothing."""
    name, version = store.name(path), info.version or None
    tail_at = max(info.size - TAIL_READ, 0)
    tail = store.read(path, start + tail_at, info.size - tail_at, version)

    def read(offset: int, size: int) -> bytes | bytearray:
        if offset < 0 or offset + size > info.size:
            raise ValueError("a record lies outside the file")
        if size > MAX_INDEX:
            raise LimitError(f"has a directory or a pickle of more than {MAX_INDEX >> 20} MiB")
        if offset >= tail_at:
            return tail[offset - tail_at : offset - tail_at + size]
        return store.read(path, start + offset, size, version)

    refuse_pointer(tail, name)
    try:
        records = _records(read, *_directory(tail))
        if "byteorder" in records and read(*records["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        pickled = read(*records["data.pkl"])
    except LimitError as error:
        raise past_limit(name, error) from error
    except (ValueError, KeyError, IndexError, struct.error) as error:
        raise InputError(
            f"{name} is cut short, or is not a plain torch.save file ({error}). Copy it again, or save it again "
            "with torch 1.6 or later."
        ) from error
    moved = {key: Record(start + record.offset, record.size) for key, record in records.items()}
    return Archive(unpickle.loads(pickled, name), moved, path, name, version)


def locate_item(item: Blob, head: bytes | bytearray | memoryview, name: str) -> Blob:
    """Where the elements of a single-tensor archive are, from its first bytes."""
    found = re.search(rb"PK\x03\x04.{4}(..).{16}(..)(..)[^/]{1,255}/data/0(?=FB|\x01\x00|$)", head, re.DOTALL)
    if not found or head[:4] != b"PK\x03\x04" or found[1] != b"\0\0":
        raise InputError(f"{name} has a damaged or compressed chunk at byte {item.offset}. Copy it again.")
    payload = found.start() + LOCAL.size + sum(int.from_bytes(found[group], "little") for group in (2, 3))
    tensor = _item_pickle(bytes(head[LOCAL.size + sum(LOCAL.unpack_from(head)[-2:]) : found.start()]), name)
    fits = isinstance(tensor, unpickle.Tensor) and tensor.dtype == item.dtype
    if not fits or [n for n in tensor.shape if n != 1] != [n for n in item.shape if n != 1]:
        raise InputError(f"The chunk at byte {item.offset} of {name} is not what the index says. Copy both again.")
    return _view(tensor, Record(item.offset + payload, item.length - payload), item, name)


_item_pickle = functools.lru_cache(256)(unpickle.loads)  # chunks of one shape have the same


def _view(tensor: unpickle.Tensor, record: Record, like: Blob, name: str) -> Blob:
    if tensor.dtype not in SIZE:
        raise InputError(f"{name} holds a tensor of the type {tensor.dtype!r}. Save the model in a float type.")
    size = SIZE[tensor.dtype]
    axes = list(zip(tensor.shape, tensor.strides, row_major(tensor.shape), strict=True))
    span = 0 if 0 in tensor.shape else 1 + sum((count - 1) * stride for count, stride, _ in axes)
    if (tensor.offset + span) * size > record.size:
        raise InputError(f"{name} holds a tensor that is larger than its storage. Copy it again.")
    plain = all(stride == usual for count, stride, usual in axes if count > 1)
    offset, strides = record.offset + tensor.offset * size, None if plain else tensor.strides
    return Blob(like.path, offset, span * size, tensor.dtype, tensor.shape, strides, False, like.version)


def _directory(tail: bytearray) -> tuple[int, int]:
    """The central directory's offset and size."""
    end = tail.rfind(b"PK\x05\x06")
    if end < 0:
        raise ValueError("no zip directory")
    size, offset = END.unpack_from(tail, end)[5:7]
    if end >= 20 + END64.size and tail[end - 20 : end - 16] == b"PK\x06\x07":
        size, offset = END64.unpack_from(tail, end - 20 - END64.size)[-2:]
    return offset, size


class _Entry(NamedTuple):
    header: int
    size: int
    described: bool
    key: str


def _records(read: Read, offset: int, size: int) -> dict[str, Record]:
    entries = sorted(_entries(read(offset, size)))
    ends = [entry.header for entry in entries[1:]] + [offset]
    # torch aligns each payload and leaves no gaps, which places them all without a request for each.
    starts = [(end - entry.size) // ALIGNMENT * ALIGNMENT for entry, end in zip(entries, ends, strict=True)]
    for entry, start, end in zip(entries, starts, ends, strict=True):
        if start <= entry.header or end - start - entry.size not in ((16, 24) if entry.described else (0,)):
            starts = [e.header + LOCAL.size + sum(LOCAL.unpack(read(e.header, LOCAL.size))[-2:]) for e in entries]
            break
    if any(start + entry.size > end for entry, start, end in zip(entries, starts, ends, strict=True)):
        raise ValueError("records overlap")
    return {entry.key: Record(start, entry.size) for entry, start in zip(entries, starts, strict=True)}


def _entries(directory: bytes | bytearray) -> list[_Entry]:
    entries, at = [], 0
    while at < len(directory):
        magic, _, _, flags, method, _, _, _, packed, size, *lengths, _, _, _, header = CENTRAL.unpack_from(
            directory, at
        )
        name_at = at + CENTRAL.size
        extra = directory[name_at + lengths[0] : name_at + lengths[0] + lengths[1]]
        name = directory[name_at : name_at + lengths[0]].decode(errors="replace")
        if magic != b"PK\x01\x02" or method:
            raise ValueError(f"{name!r} is compressed" if method else "a damaged zip directory")
        size, packed, header = _widen(extra, [size, packed, header])
        entries.append(_Entry(header, size, bool(flags & HAS_DESCRIPTOR), name.partition("/")[2]))
        at = name_at + sum(lengths)
    return entries


def _widen(extra: bytes | bytearray, values: list[int]) -> list[int]:
    """Replace the values that did not fit 32 bits with those in the zip64 field."""
    at = 0
    while at < len(extra):
        kind, length = struct.unpack_from("<2H", extra, at)
        if kind == 1:
            wide = list(struct.unpack_from(f"<{length // 8}Q", extra, at + 4))
            return [wide.pop(0) if value == IN_ZIP64 else value for value in values]
        at += 4 + length
    return values
