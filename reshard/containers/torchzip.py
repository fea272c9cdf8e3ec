"""Read and write torch.save's format: an uncompressed zip with a pickle and one record for each storage."""

import array
import hashlib
import io
import itertools
import json
import operator
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from reshard.containers import pickler, unpickle
from reshard.containers.blob import Blob, LimitError, new, past_limit, row_major
from reshard.containers.documents import refuse_pointer
from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.storage import FileInfo, Reader

LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END64 = struct.Struct("<4sQ2H2I4Q")
END = struct.Struct("<4s4H2IH")
ALIGNMENT = 64
HAS_DESCRIPTOR = 8
IN_ZIP64 = 0xFFFFFFFF
ZIP64_VERSION = 45
EPOCH = 0x21  # 1980-01-01: no clock, so that a rerun gives the same bytes
_CRC_IN_CENTRAL = 16  # the offset of that field
TAIL_READ = 1 << 16  # from a bucket, where it saves round trips
LEAST_TAIL = 256  # holds a Git LFS pointer or the end records, and is shorter than any archive's directory
MAX_INDEX = 1 << 28  # for the directory and for the pickle
ITEM_HEAD = 4096  # holds the header of any single-tensor archive


class ZipRecord(NamedTuple):
    offset: int
    size: int


class Archive(NamedTuple):
    """A torch.save file, with its tensors not yet read."""

    value: Any
    records: dict[str, ZipRecord]
    path: str
    name: str
    version: str | None

    def blob(self, tensor: unpickle.Tensor) -> Blob:
        record = self.records.get(f"data/{tensor.key}")
        if record is None:
            raise InputError(f"{self.name} lacks the storage {tensor.key!r}. Copy it again.")
        return view(tensor, record, self.path, self.version, self.name)


class _File(io.RawIOBase):
    """An archive as zipfile wants it. One request for its tail usually brings the whole directory."""

    def __init__(self, store: Reader, path: str, info: FileInfo, start: int) -> None:
        self._store = store
        self._path = path
        self._start = start
        self._version = info.version or None
        self._size = info.size
        self._at = 0
        self._tail_at = max(info.size - (TAIL_READ if store.remote else LEAST_TAIL), 0)
        self.tail = self._fetch(self._tail_at, info.size - self._tail_at)

    def _fetch(self, offset: int, size: int) -> bytearray:
        return self._store.read(self._path, self._start + offset, size, self._version)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: self._size}[whence]
        self._at = max(origin + offset, 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self.span(self._at, self._size - self._at if size < 0 else size)
        self._at += len(data)
        return bytes(data)

    def span(self, offset: int, size: int) -> bytearray:
        if offset < 0 or offset + size > self._size:
            raise ValueError("a record lies outside the file")
        if size > MAX_INDEX:
            raise LimitError(f"has a directory or a pickle of more than {MAX_INDEX >> 20} MiB")
        at = offset - self._tail_at
        return self.tail[at : at + size] if at >= 0 else self._fetch(offset, size)


class RawArchive(NamedTuple):
    """A torch.save file whose pickle is not yet interpreted."""

    pickled: bytes
    records: dict[str, ZipRecord]

    def fingerprint(self) -> bytes:
        """Equal for files that hold the same value in the same places, such as those of EP ranks."""
        places = array.array("Q", itertools.chain.from_iterable(self.records.values()))
        parts = (self.pickled, json.dumps(list(self.records)).encode(), places)
        return b"".join(hashlib.sha256(part).digest() for part in parts)


def read_archive(store: Reader, path: str, info: FileInfo, start: int = 0) -> Archive:
    """The archive that takes up info.size bytes from `start`. An empty version pins nothing."""
    return interpreted(read_raw(store, path, info, start), store, path, info)


def interpreted(raw: RawArchive, store: Reader, path: str, info: FileInfo) -> Archive:
    name = store.name(path)
    return Archive(unpickle.loads(raw.pickled, name), raw.records, path, name, info.version or None)


def read_raw(store: Reader, path: str, info: FileInfo, start: int = 0) -> RawArchive:
    """The directory and the pickle of an archive, which is held against its CRC."""
    name = store.name(path)
    file = _File(store, path, info, start)
    refuse_pointer(file.tail, name)
    try:
        records, crc = _records(file)
        pickled = _pickle(file, records)
    except LimitError as error:
        raise past_limit(name, error) from error
    except (ValueError, KeyError, struct.error, zipfile.BadZipFile, NotImplementedError) as error:
        raise InputError(
            f"{name} is cut short, or is not a plain torch.save file ({error}). Copy it again, or save it again "
            "with torch 1.6 or later."
        ) from error
    check_crc(pickled, crc, name)
    if start:
        records = {key: ZipRecord(start + offset, size) for key, (offset, size) in records.items()}
    return RawArchive(pickled, records)


def _pickle(file: _File, records: dict[str, ZipRecord]) -> bytes:
    """The pickle of a little-endian archive. Its byte order follows it closely, so one request brings both."""
    pickle = records["data.pkl"]
    order = records.get("byteorder")
    if order is None:
        return bytes(file.span(*pickle))
    if 0 <= order.offset - pickle.offset - pickle.size <= ITEM_HEAD:
        both = file.span(pickle.offset, order.offset + order.size - pickle.offset)
        pickled = both[: pickle.size]
        byte_order = both[order.offset - pickle.offset :]
    else:
        pickled = file.span(*pickle)
        byte_order = file.span(*order)
    if byte_order != b"little":
        raise ValueError("it is big-endian")
    return bytes(pickled)


def _records(file: _File) -> tuple[dict[str, ZipRecord], int]:
    """Where each record is, and the pickle's CRC. That is 0 where torch was told to skip it."""
    with zipfile.ZipFile(file) as archive:
        entries = sorted(archive.infolist(), key=operator.attrgetter("header_offset"))
    if compressed := [entry.filename for entry in entries if entry.compress_type]:
        raise ValueError(f"{compressed[0]!r} is compressed")
    headers = [entry.header_offset for entry in entries]
    if headers[:1] != [0]:  # zipfile shifts every record to make up for bytes that were lost or added
        raise ValueError("its directory is not where it should be")
    ends = [*headers[1:], archive.start_dir]
    starts = _aligned_starts(entries, ends) or [_payload_start(file, header) for header in headers]
    records = {}
    crc = 0
    for entry, start, end in zip(entries, starts, ends, strict=True):
        if start + entry.file_size > end:
            raise ValueError("records overlap")
        key = entry.filename.partition("/")[2]
        records[key] = new(ZipRecord, (start, entry.file_size))
        if key == "data.pkl":
            crc = entry.CRC
    return records, crc


def _aligned_starts(entries: list[zipfile.ZipInfo], ends: list[int]) -> list[int] | None:
    """torch aligns each payload and leaves no gaps, which places them all with no request. None for another writer."""
    starts = []
    for entry, end in zip(entries, ends, strict=True):
        start = (end - entry.file_size) // ALIGNMENT * ALIGNMENT
        descriptor_sizes = (16, 24) if entry.flag_bits & HAS_DESCRIPTOR else (0,)
        if start <= entry.header_offset or end - start - entry.file_size not in descriptor_sizes:
            return None
        starts.append(start)
    return starts


def _payload_start(file: _File, header: int) -> int:
    *_, name_size, extra_size = LOCAL.unpack(file.span(header, LOCAL.size))
    return int(header + LOCAL.size + name_size + extra_size)


def check_crc(pickled: bytes | bytearray, crc: int, name: str) -> None:
    """One flipped bit in a pickle can give a tensor another's storage, and torch.load does not look."""
    if crc and zlib.crc32(pickled) != crc:
        raise InputError(f"{name} holds a damaged pickle: it fails the zip's CRC. Copy the file again.")


def view(tensor: unpickle.Tensor, record: ZipRecord, path: str, version: str | None, name: str) -> Blob:
    """Where a tensor's elements are, given the record of its storage."""
    if tensor.dtype not in SIZE:
        raise InputError(f"{name} holds a tensor of the type {tensor.dtype!r}. Save the model in a float type.")
    size = SIZE[tensor.dtype]
    axes = list(zip(tensor.shape, tensor.strides, row_major(tensor.shape), strict=True))
    span = 0 if 0 in tensor.shape else 1 + sum((count - 1) * stride for count, stride, _ in axes)
    if (tensor.offset + span) * size > record.size:
        raise InputError(f"{name} holds a tensor that is larger than its storage. Copy it again.")
    is_row_major = all(stride == usual for count, stride, usual in axes if count > 1)
    offset = record.offset + tensor.offset * size
    strides = None if is_row_major else tensor.strides
    return Blob(path, offset, span * size, tensor.dtype, tensor.shape, strides, False, version)


class Frame(NamedTuple):
    """The file is before[0], array 0, before[1], array 1, ..., tail."""

    before: list[bytes]
    tail: bytes
    crc_at: list[int]  # where in the tail each array's CRC-32 belongs


def frame(value: Any, sizes: Sequence[int], constants: Sequence[tuple[str, bytes]] = ()) -> Frame:
    """Frame a value whose tensors use the records "0", "1", ... of these sizes, and these constant records.

    An array's CRC is known only once every part of it is written, so it goes in the central directory alone, where
    readers look. There is no .format_version record: with one, torch may compute offsets instead of reading them.
    """
    return frame_pickle(pickler.dumps(value), sizes, constants)


def frame_pickle(pickled: bytes, sizes: Sequence[int], constants: Sequence[tuple[str, bytes]] = ()) -> Frame:
    """`frame`, for a value that is pickled already."""
    records: list[tuple[str, bytes | int]] = [("data.pkl", pickled), ("byteorder", b"little")]
    records += [(f"data/{key}", data) for key, data in constants]
    records += [(f"data/{index}", size) for index, size in enumerate(sizes)]
    records.append(("version", b"3\n"))
    before = []
    crc_at = []
    offset = 0
    pending = bytearray()
    directory = bytearray()
    for key, body in records:
        name = f"archive/{key}".encode()
        size = body if isinstance(body, int) else len(body)
        crc = 0 if isinstance(body, int) else zlib.crc32(body)
        header = _local_header(name, offset, size)
        descriptor = _descriptor(size, crc)
        pending += header
        if isinstance(body, int):
            before.append(bytes(pending))
            crc_at.append(len(directory) + _CRC_IN_CENTRAL)
            pending.clear()
        else:
            pending += body
        pending += descriptor
        directory += _central_header(name, offset, size, crc)
        offset += len(header) + size + len(descriptor)
    tail = bytes(pending + directory) + _end(len(records), offset, len(directory))
    return Frame(before, tail, [len(pending) + at for at in crc_at])


def small_archive(value: Any, constants: Sequence[tuple[str, bytes]] = ()) -> bytes:
    """A whole torch.save file, for a value with no large tensors."""
    return frame(value, (), constants).tail


def _local_header(name: bytes, offset: int, size: int) -> bytes:
    extra = struct.pack("<2H2Q", 1, 16, 0, 0) if size >= IN_ZIP64 else b""
    padding = -(offset + LOCAL.size + len(name) + len(extra) + 4) % ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
    fixed = LOCAL.pack(b"PK\x03\x04", ZIP64_VERSION, HAS_DESCRIPTOR, 0, 0, EPOCH, 0, 0, 0, len(name), len(extra))
    return fixed + name + extra


def _descriptor(size: int, crc: int) -> bytes:
    return struct.pack("<4sI2Q" if size >= IN_ZIP64 else "<4s3I", b"PK\x07\x08", crc, size, size)


def _central_header(name: bytes, offset: int, size: int, crc: int) -> bytes:
    wide = [value for value in (size, size, offset) if value >= IN_ZIP64]
    extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    size = min(size, IN_ZIP64)
    offset = min(offset, IN_ZIP64)
    versions = (ZIP64_VERSION, ZIP64_VERSION, HAS_DESCRIPTOR, 0, 0, EPOCH)
    fixed = CENTRAL.pack(b"PK\x01\x02", *versions, crc, size, size, len(name), len(extra), 0, 0, 0, 0, offset)
    return fixed + name + extra


def _end(count: int, offset: int, size: int) -> bytes:
    wide = END64.pack(b"PK\x06\x06", END64.size - 12, ZIP64_VERSION, ZIP64_VERSION, 0, 0, count, count, size, offset)
    locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1)
    short = min(count, 0xFFFF)
    return wide + locator + END.pack(b"PK\x05\x06", 0, 0, short, short, size, min(offset, IN_ZIP64), 0)
