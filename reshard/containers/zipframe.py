"""The bytes that surround the arrays of a torch.save file, worked out from their sizes alone."""

import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from reshard.containers import pickler
from reshard.containers.torchzip import ALIGNMENT, CENTRAL, END, END64, HAS_DESCRIPTOR, IN_ZIP64, LOCAL

ZIP64_VERSION = 45
EPOCH = 0x21  # 1980-01-01: no clock, so that a rerun gives the same bytes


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
    records: list[tuple[str, bytes | int]] = [("data.pkl", pickler.dumps(value)), ("byteorder", b"little")]
    records += [(f"data/{key}", data) for key, data in constants]
    records += [(f"data/{index}", size) for index, size in enumerate(sizes)]
    records.append(("version", b"3\n"))
    before, crc_at, offset = [], [], 0
    pending, directory = bytearray(), bytearray()
    for key, body in records:
        name = f"archive/{key}".encode()
        size, crc = (body, 0) if isinstance(body, int) else (len(body), zlib.crc32(body))
        header, descriptor = _local_header(name, offset, size), _descriptor(size, crc)
        pending += header
        if isinstance(body, int):
            before.append(bytes(pending))
            crc_at.append(len(directory) + 16)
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
    size, offset = min(size, IN_ZIP64), min(offset, IN_ZIP64)
    versions = (ZIP64_VERSION, ZIP64_VERSION, HAS_DESCRIPTOR, 0, 0, EPOCH)
    return (
        CENTRAL.pack(b"PK\x01\x02", *versions, crc, size, size, len(name), len(extra), 0, 0, 0, 0, offset)
        + name
        + extra
    )


def _end(count: int, offset: int, size: int) -> bytes:
    wide = END64.pack(b"PK\x06\x06", END64.size - 12, ZIP64_VERSION, ZIP64_VERSION, 0, 0, count, count, size, offset)
    locator = struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1)
    short = min(count, 0xFFFF)
    return wide + locator + END.pack(b"PK\x05\x06", 0, 0, short, short, size, min(offset, IN_ZIP64), 0)
