"""Write a pickle that names torch's classes without importing them.

It keeps to the opcodes that torch.load accepts with weights_only=True.
"""

import pickle
import struct
from collections.abc import Callable
from itertools import chain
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
    return pickle.PROTO + bytes([2]) + writer.out + pickle.STOP


class _Writer:
    def __init__(self) -> None:
        self.out = bytearray()
        self._seen: dict[object, bytes] = {}
        self._savers: dict[type, Callable[[Any], object]] = {
            type(None): lambda _: self.out.extend(pickle.NONE),
            bool: lambda value: self.out.extend(pickle.NEWTRUE if value else pickle.NEWFALSE),
            float: lambda value: self.out.extend(struct.pack(">cd", pickle.BINFLOAT, value)),
            int: self._int,
            str: self._once,
            Global: self._once,
            Shared: self._once,
            tuple: lambda value: self._each(pickle.MARK, value, pickle.TUPLE),
            list: lambda value: self._each(pickle.EMPTY_LIST + pickle.MARK, value, pickle.APPENDS),
            dict: lambda value: self._dict(chain.from_iterable(value.items())),
            Pairs: self._dict,
            Call: lambda value: self._each(b"", value, pickle.REDUCE),
            Persistent: lambda value: self._each(b"", value, pickle.BINPERSID),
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

    def _dict(self, keys_and_values: Any) -> None:
        self._each(pickle.EMPTY_DICT + pickle.MARK, keys_and_values, pickle.SETITEMS)

    def _int(self, value: int) -> None:
        if -(2**31) <= value < 2**31:
            self.out += struct.pack("<ci", pickle.BININT, value)
        else:
            size = value.bit_length() // 8 + 1
            self.out += pickle.LONG1 + bytes([size]) + value.to_bytes(size, "little", signed=True)

    def _once(self, value: str | Global | Shared) -> None:
        if value in self._seen:
            self.out += self._seen[value]
            return
        if isinstance(value, Shared):
            self.save(value.value)
        elif isinstance(value, Global):
            self.out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
        else:
            text = value.encode("utf-8", "surrogatepass")
            self.out += struct.pack("<cI", pickle.BINUNICODE, len(text)) + text
        index = struct.pack("<I", len(self._seen))
        self.out += pickle.LONG_BINPUT + index
        self._seen[value] = pickle.LONG_BINGET + index

    def _instance(self, value: Instance) -> None:
        self._once(value.cls)
        self.out += pickle.EMPTY_TUPLE + pickle.NEWOBJ
        self.save(value.state)
        self.out += pickle.BUILD


class Pairs(list[Any]):
    """A dict given as key, value, key, value, for keys that cannot be hashed here."""
