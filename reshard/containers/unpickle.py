"""Read a pickle as data. Nothing that it names is imported or called.

Python's own unpickler can be told to import nothing, but a few bytes can still make it allocate gigabytes for its memo,
overflow the C stack on a deep tuple, or hash a tuple that doubles at each level. This one refuses those.
"""

import contextlib
import functools
import io
import pickle
import pickletools
from collections.abc import Callable, Mapping
from functools import partial
from struct import Struct
from typing import Any, NamedTuple, Protocol

from reshard import kernels
from reshard.containers.blob import LimitError, Size, whole_numbers
from reshard.dtypes import FROM_STORAGE, FROM_TORCH
from reshard.errors import InputError, memory_explained
from reshard.gc import gc_paused

MAX_KEY_NODES = 256
MAX_CLASSES = 256
MAX_REPEAT = 16  # what shared containers may add up to, in values for each byte of the pickle
_WORTH_KEEPING = 8  # the size of a container this large is not counted twice
_CONTAINERS = (tuple, list, dict)
_U32 = Struct("<I").unpack_from
_OPCODES = {ord(opcode.code): opcode.name for opcode in pickletools.opcodes}
_CONSTANTS: dict[str, Any] = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_NUMBERS = {"BININT": Struct("<i"), "BININT2": Struct("<H"), "BINFLOAT": Struct(">d")}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_UTF8, _LATIN1 = (partial(str, encoding=name, errors="surrogatepass") for name in ("utf-8", "latin1"))
# Opcodes that are followed by a length of this many bytes, and then by that many bytes.
_SIZED: dict[str, tuple[int, Callable[[bytes], Any]]] = {
    "SHORT_BINUNICODE": (1, _UTF8),
    "BINUNICODE": (4, _UTF8),
    "BINUNICODE8": (8, _UTF8),
    "SHORT_BINSTRING": (1, _LATIN1),
    "BINSTRING": (4, _LATIN1),
    "SHORT_BINBYTES": (1, bytes),
    "BINBYTES": (4, bytes),
    "BINBYTES8": (8, bytes),
    "BYTEARRAY8": (8, bytes),
    "LONG1": (1, partial(int.from_bytes, byteorder="little", signed=True)),
}


class Inert:
    """Stands for an instance of a class that the pickle names, and keeps its state."""

    __slots__ = ("qualname", "state")

    def __init__(self, qualname: str = "") -> None:
        self.qualname = qualname
        self.state: Any = None


class _Instance(Inert):
    __slots__ = ()

    def __init__(self, *arguments: Any) -> None:
        self.state = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class Storage(NamedTuple):
    key: str
    dtype: str


class Tensor(NamedTuple):
    """A saved tensor: a view of one of the archive's records."""

    key: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def loads(data: bytes | bytearray | memoryview, name: str) -> Any:
    """The pickle's value. A tensor becomes a Tensor, and any other class, function or instance an Inert."""
    try:
        with gc_paused(), memory_explained(f"reading {name}"):
            return interpret(bytes(data), _StandIns())
    except MemoryError:
        raise
    except LimitError as error:
        raise InputError(
            f"{name} {error}, which is past reshard's limit. It holds a damaged pickle, or one made to do harm. "
            "Use another copy."
        ) from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{name} holds a damaged pickle ({type(error).__name__}). Copy the file again.") from error


def loads_instances(data: bytes, name: str) -> Any:
    """As `loads`, for a large pickle of instances and no tensors. Python's own unpickler reads it, if that is safe."""
    if kernels.loops.is_plain_pickle(data):
        with gc_paused(), contextlib.suppress(Exception):  # `loads` then says what is wrong
            return _Unpickler(io.BytesIO(data)).load()
    return loads(data, name)


class _Unpickler(pickle.Unpickler):
    """Each name is a new class that does nothing, so whatever a pickle does to one goes with it."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._classes: dict[str, type] = {}

    def find_class(self, module: str, name: str) -> type:
        if (dotted := f"{module}.{name}") not in self._classes:
            if len(self._classes) == MAX_CLASSES or (dotted in _KNOWN and dotted != "torch.Size"):
                raise pickle.UnpicklingError(dotted)
            special = (
                {"__new__": functools.cache(lambda cls, sizes: Size(whole_numbers(sizes)))} if dotted in _KNOWN else {}
            )
            self._classes[dotted] = type("Instance", (_Instance,), {"__slots__": (), "qualname": dotted, **special})
        return self._classes[dotted]


def fields(value: Any) -> dict[str, Any]:
    """The attributes of an unpickled object, or the items of a dict. Empty for anything else."""
    if isinstance(value, Inert):
        value = getattr(value, "state", None)
    return value if isinstance(value, dict) else {}


def qualname(value: Any) -> str:
    """The dotted name of an unpickled class, or of an instance's class."""
    named = isinstance(value, Inert) or (isinstance(value, type) and issubclass(value, Inert))
    return str(getattr(value, "qualname", "")) if named else ""


def torch_dtype(value: Any) -> str | None:
    return FROM_TORCH.get(qualname(value).removeprefix("torch."))


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Tensor:
    dtype = (torch_dtype(rest[2]) or qualname(rest[2]) if len(rest) > 2 else None) or storage.dtype
    if not isinstance(storage, Storage) or len(shape) != len(strides):
        raise ValueError("not a tensor")
    return Tensor(storage.key, dtype, whole_numbers([offset])[0], whole_numbers(shape), whole_numbers(strides))


def _subclass(rebuild: Any, kind: Any, args: tuple[Any, ...], state: Any) -> Any:
    """A tensor with attributes is that tensor. One that wraps others, as a DTensor does, keeps its arguments too."""
    if isinstance(made := _StandIns().called(rebuild, args), Inert):
        made.qualname = qualname(kind)
        made.state = (args, state)
    return made


_KNOWN: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": dict,
    "collections.defaultdict": lambda *factory: {},
    "torch.Size": whole_numbers,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "torch._tensor._rebuild_from_type_v2": _subclass,
}


class Objects(Protocol):
    """What stands in for the things that a pickle would import and call."""

    def named(self, dotted: str) -> Any: ...
    def called(self, function: Any, args: tuple[Any, ...]) -> Any: ...
    def built(self, instance: Any, state: Any) -> None: ...
    def persistent(self, pid: Any) -> Any: ...


class _StandIns:
    def named(self, dotted: str) -> Inert:
        return Inert(dotted)

    def called(self, function: Inert, args: tuple[Any, ...]) -> Any:
        if known := _KNOWN.get(function.qualname):
            return known(*args)
        return Inert(function.qualname)

    def built(self, instance: Any, state: Any) -> None:
        if isinstance(instance, Inert):
            instance.state = state

    def persistent(self, pid: Any) -> Storage:
        kind = qualname(pid[1]).rpartition(".")[2]
        if not isinstance(pid[2], str | int):
            raise ValueError("not a storage")
        return Storage(str(pid[2]), "uint8" if kind == "UntypedStorage" else FROM_STORAGE.get(kind, kind))


def interpret(data: bytes, objects: Objects) -> Any:
    """The pickle's value. One flat loop, with the commonest opcodes first: an index has millions."""
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    shared = _Shared(MAX_REPEAT * len(data))
    at = 0
    while True:
        op = _OPCODES[data[at]]
        at += 1
        if op in {"BINGET", "LONG_BINGET"}:
            value = memo[data[at] if op == "BINGET" else _U32(data, at)[0]]
            at += 1 if op == "BINGET" else 4
            stack.append(shared.again(value) if type(value) in _CONTAINERS else value)
        elif op == "MEMOIZE":
            memo[len(memo)] = stack[-1]
        elif op in {"BINPUT", "LONG_BINPUT"}:
            memo[data[at] if op == "BINPUT" else _U32(data, at)[0]] = stack[-1]
            at += 1 if op == "BINPUT" else 4
        elif op == "BININT1":
            stack.append(data[at])
            at += 1
        elif op in _NUMBERS:
            stack += _NUMBERS[op].unpack_from(data, at)
            at += _NUMBERS[op].size
        elif op == "MARK":
            marks.append(stack)
            stack = []
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
        elif op in {"REDUCE", "NEWOBJ", "NEWOBJ_EX"}:
            if op == "NEWOBJ_EX":
                stack.pop()  # the keywords
            args = stack.pop()
            stack[-1] = objects.called(stack[-1], args)
        elif op in {"EMPTY_DICT", "EMPTY_LIST"}:
            stack.append({} if op == "EMPTY_DICT" else [])
        elif op in {"SETITEMS", "SETITEM"}:
            items, stack = (stack, marks.pop()) if op == "SETITEMS" else (_take(stack, 2), stack)
            if type(shared.unshared(stack[-1])) is dict:
                keys = [key if type(key) is str else _key(key) for key in items[::2]]
                stack[-1].update(zip(keys, items[1::2], strict=True))
        elif op == "BUILD":
            state = stack.pop()
            objects.built(stack[-1], state)
        elif op == "TUPLE":
            items = stack
            stack = marks.pop()
            stack.append(tuple(items))
        elif op in _TUPLES:
            stack.append(tuple(_take(stack, _TUPLES[op])))
        elif op in _SIZED:
            width, make = _SIZED[op]
            start = at + width
            at = start + int.from_bytes(data[at:start], "little")
            stack.append(make(data[start:at]))
        elif op in {"APPENDS", "ADDITEMS", "APPEND"}:
            items, stack = (_take(stack, 1), stack) if op == "APPEND" else (stack, marks.pop())
            if type(shared.unshared(stack[-1])) is list:
                stack[-1] += items
        elif op == "BINPERSID":
            stack[-1] = objects.persistent(stack[-1])
        elif op == "GLOBAL":
            end = data.index(b"\n", data.index(b"\n", at) + 1)
            stack.append(objects.named(data[at:end].decode().replace("\n", ".")))
            at = end + 1
        elif op == "STACK_GLOBAL":
            stack.append(objects.named(".".join(_take(stack, 2))))
        elif op in {"EMPTY_SET", "FROZENSET", "POP_MARK"}:
            stack = stack if op == "EMPTY_SET" else marks.pop()
            stack += [objects.named("builtins.set")] * (op != "POP_MARK")
        elif op == "POP":
            stack.pop()
        elif op in {"PROTO", "FRAME"}:
            at += 1 if op == "PROTO" else 8
        elif op == "STOP":
            return stack.pop()
        else:
            raise ValueError(f"opcode {op}")


def _take(stack: list[Any], count: int) -> list[Any]:
    if len(stack) < count:
        raise ValueError("too few values")
    items = stack[-count:]
    del stack[-count:]
    return items


def _size(value: Any, limit: int, known: Mapping[int, tuple[int, Any]]) -> int:
    """How many values it holds when written out, or some number past the limit. `known` has sizes by id."""
    waiting = [value]
    size = 1
    while waiting and size <= limit:
        if isinstance(held := waiting.pop(), _CONTAINERS):
            if id(held) in known:
                size += known[id(held)][0]
            else:
                size += len(held)
                waiting += held.values() if isinstance(held, dict) else held
    return size


def _key(key: Any) -> Any:
    if isinstance(key, tuple) and _size(key, MAX_KEY_NODES, {}) > MAX_KEY_NODES:
        raise LimitError(f"has a key of more than {MAX_KEY_NODES} values")
    return key


class _Shared:
    """Keeps the value, written out as a tree, in proportion to the pickle."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._seen: dict[int, Any] = {}  # holds each value, so that its id is not used again
        self._sizes: dict[int, tuple[int, Any]] = {}

    def again(self, value: Any) -> Any:
        size = _size(value, self._budget, self._sizes)
        self._budget -= size
        if self._budget < 0:
            raise LimitError(f"repeats more than {MAX_REPEAT} values for each of its bytes")
        if size > _WORTH_KEEPING:
            self._sizes[id(value)] = size - 1, value
        if type(value) is not tuple:
            self._seen[id(value)] = value
        return value

    def unshared(self, value: Any) -> Any:
        """None for a container that was counted already, which only a recursive value would add to."""
        return None if id(value) in self._seen else value
