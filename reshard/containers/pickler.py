"""Write a pickle that names torch's classes without importing them.

It keeps to the opcodes that torch.load accepts with weights_only=True.
"""

import pickle
import struct
from collections.abc import Iterable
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


class WithState(NamedTuple):
    """What a call makes, with these attributes then set."""

    made: Call
    state: Any


class Persistent(NamedTuple):
    id: tuple[Any, ...]


class Opcodes(NamedTuple):
    """A whole value that is pickled already, without the protocol and the STOP around it."""

    data: bytes


class Shared:
    """A value that is written once and referred to afterwards."""

    def __init__(self, value: Any) -> None:
        self.value = value


STRIDED = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))  # the layout of a dense tensor


def dtype(name: str) -> Global:
    return Global("torch", DTYPES[name].torch)


def namespace(values: dict[str, Any]) -> Instance:
    return Instance(Global("argparse", "Namespace"), values)


def tensor(key: str, element: str, shape: tuple[int, ...]) -> Call:
    """A row-major tensor that fills the archive's record `key`."""
    strides = row_major(shape)
    kind = DTYPES[element]
    count = shape[0] * strides[0] if shape else 1
    view = (0, shape, strides, False, Call(Global("collections", "OrderedDict"), ()))
    if kind.storage:
        storage = Persistent(("storage", Global("torch", kind.storage), key, "cpu", count))
        return Call(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *view))
    storage = Persistent(("storage", Global("torch.storage", "UntypedStorage"), key, "cpu", count * kind.size))
    return Call(Global("torch._utils", "_rebuild_tensor_v3"), (storage, *view, dtype(element)))


OPEN = pickle.EMPTY_TUPLE + pickle.NEWOBJ + pickle.EMPTY_DICT + pickle.MARK  # between a class and its instance's fields
CLOSE = pickle.SETITEMS + pickle.BUILD  # after them
_INT = struct.Struct("<ci").pack
_INDEX = struct.Struct("<cI").pack


def dumps(value: Any) -> bytes:
    return whole([Memo().encode(value)])


def whole(parts: Iterable[bytes]) -> bytes:
    return b"".join([pickle.PROTO, bytes([2]), *parts, pickle.STOP])


def integer(value: int) -> bytes:
    if -(2**31) <= value < 2**31:
        return _INT(pickle.BININT, value)
    size = value.bit_length() // 8 + 1
    return pickle.LONG1 + bytes([size]) + value.to_bytes(size, "little", signed=True)


class Memo(dict[Any, bytes]):
    """Gives a value's opcodes the first time, and a reference to them afterwards. Ask in the order of writing."""

    def __missing__(self, value: Any) -> bytes:
        if type(value) is str:
            text = value.encode("utf-8", "surrogatepass")
            written = _INDEX(pickle.BINUNICODE, len(text)) + text
        else:
            written = self.opcodes(value)
        return written + self.remembered(value)

    def remembered(self, value: Any) -> bytes:
        """The opcode that puts a value in the memo, once it is written."""
        index = len(self)
        self[value] = _INDEX(pickle.LONG_BINGET, index)
        return _INDEX(pickle.LONG_BINPUT, index)

    def opcodes(self, value: Any) -> bytes:
        """Those that make a value which is remembered, other than text."""
        if type(value) is Shared:
            return self.encode(value.value)
        return pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()

    def encode(self, value: Any) -> bytes:
        """The opcodes of any value."""
        kind = type(value)
        if kind in (str, Global, Shared):
            return self[value]
        if kind is int:
            return integer(value)
        if kind is float:
            return struct.pack(">cd", pickle.BINFLOAT, value)
        if kind is bool or value is None:
            return {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value]
        if kind is Opcodes:
            return bytes(value.data)
        if kind is Instance:
            return self[value.cls] + pickle.EMPTY_TUPLE + pickle.NEWOBJ + self.encode(value.state) + pickle.BUILD
        before, after = _AROUND[kind]
        items = chain(*value.items()) if kind is dict else value
        return b"".join([before, *map(self.encode, items), after])


_AROUND = {
    tuple: (pickle.MARK, pickle.TUPLE),
    list: (pickle.EMPTY_LIST + pickle.MARK, pickle.APPENDS),
    dict: (pickle.EMPTY_DICT + pickle.MARK, pickle.SETITEMS),
    Call: (b"", pickle.REDUCE),
    WithState: (b"", pickle.BUILD),
    Persistent: (b"", pickle.BINPERSID),
}
