"""Find the elements of an item: a torch.save archive of one tensor, as DCP stores each chunk.

Only its first bytes are read, and not its directory, which would cost a request for each chunk.
"""

import functools
import re
from typing import Any

from reshard.containers import unpickle
from reshard.containers.blob import Blob, Shape, new
from reshard.containers.torchzip import HAS_DESCRIPTOR, LOCAL, ZipRecord, check_crc, view
from reshard.errors import InputError
from reshard.storage import Reader

_FIRST_STORAGE = re.compile(  # the local header of the record data/0
    rb"PK\x03\x04.{4}(?P<compression>..).{16}(?P<name_size>..)(?P<extra_size>..)[^/]{1,255}/data/0(?=FB|\x01\x00|$)",
    re.DOTALL,
)


class ItemLocator:
    """Locates the items of one store. Those of one shape begin with the same bytes, which are parsed once."""

    def __init__(self, store: Reader) -> None:
        self._store = store
        # By an item's length, type and shape: its bytes before the elements, and the blob that they gave.
        self._known: dict[object, tuple[bytes, Blob]] = {}

    def locate(self, item: Blob, head: memoryview) -> Blob:
        """As `locate_item`."""
        kind = item.length, item.dtype, item.shape
        if known := self._known.get(kind):
            header, like = known
            if head[: len(header)].tobytes() == header:
                start = item.offset + len(header)
                fields = item.path, start, like.length, like.dtype, like.shape, like.strides, False, item.version
                return new(Blob, fields)
        located = locate_item(item, head, self._store.name(item.path))
        header_size = located.offset - item.offset
        if header_size <= len(head):
            self._known[kind] = head[:header_size].tobytes(), located
        return located


def locate_item(item: Blob, head: bytes | bytearray | memoryview, name: str) -> Blob:
    """Where the elements of a single-tensor archive are, from its first bytes."""
    header = _FIRST_STORAGE.search(head)
    if not header or head[:4] != b"PK\x03\x04" or header["compression"] != b"\0\0":
        raise InputError(f"{name} has a damaged or compressed chunk at byte {item.offset}. Copy it again.")
    name_size = int.from_bytes(header["name_size"], "little")
    extra_size = int.from_bytes(header["extra_size"], "little")
    payload = header.start() + LOCAL.size + name_size + extra_size
    tensor = _item_pickle(bytes(head[: header.start()]), name)
    has_type = isinstance(tensor, unpickle.Tensor) and tensor.dtype == item.dtype
    if not has_type or _squeezed(tensor.shape) != _squeezed(item.shape):
        raise InputError(f"The chunk at byte {item.offset} of {name} is not what the index says. Copy both again.")
    record = ZipRecord(item.offset + payload, item.length - payload)
    return view(tensor, record, item.path, item.version, name)


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


@functools.lru_cache(256)  # chunks of one shape have the same
def _item_pickle(head: bytes, name: str) -> Any:
    """The value of an archive's first record. The directory is not at hand, but the record has its own CRC."""
    _, _, flags, _, _, _, crc, _, size, name_size, extra_size = LOCAL.unpack_from(head.ljust(LOCAL.size))
    body = head[LOCAL.size + name_size + extra_size :]
    if flags & HAS_DESCRIPTOR:
        # A shape could spell the signature, but not with the pickle's last opcode before it as well.
        descriptor = re.search(rb"(?<=\.)PK\x07\x08(.{4})", body, re.DOTALL)
        if not descriptor:
            raise InputError(f"{name} holds a damaged pickle: it does not end in its CRC. Copy the file again.")
        size = descriptor.start()
        crc = int.from_bytes(descriptor[1], "little")
    check_crc(body[:size], crc, name)
    return unpickle.loads(body, name)
