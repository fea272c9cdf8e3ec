"""Write a pickle that names torch's classes without importing them.

It keeps to the opcodes that torch.load accepts with weights_only=True.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from reshard.containers.blob import row_major
from reshard.dtypes import DTYPES


class Global(NamedTuple):
    module: str
    name: str


class Call(NamedTuple):
    function: Global
    args: tuple[Any, ...]


class Instance(NamedTuple):
    cls: Global
    state: Any


class Persistent(NamedTuple):
    id: tuple[Any, ...]


class Shared:
    """A value that is written once and referred to afterwards."""

    def __init__(self, value: Any) -> None:
        self.value = value


def dtype(name: str) -> Global:
    return Global("torch", DTYPES[name].torch)


def namespace(values: dict[str, Any]) -> Instance:
    return Instance(Global("argparse", "Namespace"), values)


def tensor(key: str, element: str, shape: tuple[int, ...]) -> Call:
    """A row-major tensor that fills the archive's record `key`."""
    strides, kind = row_major(shape), DTYPES[element]
    count = shape[0] * strides[0] if shape else 1
    view = (0, shape, strides, False, Call(Global("collections", "OrderedDict"), ()))
    if kind.storage:
        storage = Persistent(("storage", Global("torch", kind.storage), key, "cpu", count))
        return Call(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *view))
    storage = Persistent(("storage", Global("torch.storage", "UntypedStorage"), key, "cpu", count * kind.size))
    return Call(Global("torch._utils", "_rebuild_tensor_v3"), (storage, *view, dtype(element)))


def dumps(value: Any) -> bytes:
    writer = _Writer()
    writer.save(value)
    return b"\x80\x02" + bytes(writer.out) + b"."


class _Writer:
    def __init__(self) -> None:
        self.out = bytearray()
        self._seen: dict[object, bytes] = {}
        self._savers: dict[type, Callable[[Any], object]] = {
            type(None): lambda _: self.out.extend(b"N"),
            bool: lambda value: self.out.extend(b"\x88" if value else b"\x89"),
            float: lambda value: self.out.extend(struct.pack(">cd", b"G", value)),
            int: self._int,
            str: self._once,
            Global: self._once,
            Shared: self._once,
            tuple: lambda value: self._each(b"(", value, b"t"),
            list: lambda value: self._each(b"](", value, b"e"),
            dict: lambda value: self._each(b"}(", [part for item in value.items() for part in item], b"u"),
            Pairs: lambda value: self._each(b"}(", value, b"u"),
            Call: lambda value: self._each(b"", value, b"R"),
            Persistent: lambda value: self._each(b"", value, b"Q"),
            Instance: self._instance,
        }

    def save(self, value: Any) -> None:
        self._savers[type(value)](value)

    def _each(self, before: bytes, values: Any, after: bytes) -> None:
        self.out += before
        seen, savers = self._seen, self._savers
        for value in values:
            if (kind := type(value)) is str and value in seen:
                self.out += seen[value]
            else:
                savers[kind](value)
        self.out += after

    def _int(self, value: int) -> None:
        if -(2**31) <= value < 2**31:
            self.out += struct.pack("<ci", b"J", value)
        else:
            size = value.bit_length() // 8 + 1
            self.out += b"\x8a" + bytes([size]) + value.to_bytes(size, "little", signed=True)

    def _once(self, value: str | Global | Shared) -> None:
        if value in self._seen:
            self.out += self._seen[value]
            return
        if isinstance(value, Shared):
            self.save(value.value)
        elif isinstance(value, Global):
            self.out += f"c{value.module}\n{value.name}\n".encode()
        else:
            text = value.encode("utf-8", "surrogatepass")
            self.out += struct.pack("<cI", b"X", len(text)) + text
        index = struct.pack("<I", len(self._seen))
        self.out += b"r" + index
        self._seen[value] = b"j" + index

    def _instance(self, value: Instance) -> None:
        self._once(value.cls)
        self.out += b")\x81"
        self.save(value.state)
        self.out += b"b"


class Pairs(list[Any]):
    """A dict given as key, value, key, value, for keys that cannot be hashed here."""
