"""Run a pickle's opcodes, in time and memory that are in proportion to its size.

Python's own unpickler can be told to import nothing, but a few bytes can still make it allocate gigabytes for its memo,
overflow the C stack on a deep tuple, or hash a tuple that doubles at each level. This one refuses those.
"""

import pickletools
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice, takewhile
from struct import Struct
from typing import Any, NamedTuple, Protocol

from reshard.containers.blob import LimitError

MAX_KEY_NODES = 256
MAX_REPEAT = 16  # what shared containers may add up to, in values for each byte of the pickle
_WORTH_KEEPING = 8  # the size of a container this large is not counted twice
_CONTAINERS = (tuple, list, dict)
_CONTAINER_TYPES = frozenset(_CONTAINERS)  # faster for `in`
_NEWLINE = ord("\n")
_NAMES = {ord(opcode.code): sys.intern(opcode.name) for opcode in pickletools.opcodes}
_OPCODES = [_NAMES.get(byte, "unknown") for byte in range(256)]
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_FLOAT = Struct(">d")
_UTF8 = partial(str, encoding="utf-8", errors="surrogatepass")
_LATIN1 = partial(str, encoding="latin1")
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


class Objects(Protocol):
    """What stands in for the things that a pickle would import and call."""

    def named(self, dotted: str) -> Any: ...
    def called(self, function: Any, args: tuple[Any, ...]) -> Any: ...
    def built(self, instance: Any, state: Any) -> None: ...
    def persistent(self, pid: Any) -> Any: ...


class _SparseMemo(dict[int, Any]):
    """The memo of a pickle that fills its slots out of order. A distant slot costs no more than a near one."""

    def append(self, value: Any) -> None:
        self[len(self)] = value


# Python fills the slots in order. For the millions of a large index, a list takes an eighth of a dict's memory.
_Memo = list[Any] | _SparseMemo


def interpret(data: bytes, objects: Objects) -> Any:
    """The pickle's value.

    A large index has twenty million opcodes. So this is one flat loop, which tests for the commonest first.
    """
    stack: list[Any] = []
    marks: list[list[Any]] = []  # the stacks that were set aside, one for each open MARK
    memo: _Memo = []
    repeats = _Repeats(MAX_REPEAT * len(data))
    stream = iter(data)  # faster than an offset, which is a new int at each step
    for code in stream:
        op = _OPCODES[code]
        if op == "MEMOIZE":
            memo.append(stack[-1])
        elif op == "LONG_BINGET":
            slot = next(stream) | next(stream) << 8 | next(stream) << 16 | next(stream) << 24
            value = memo[slot]
            if type(value) in _CONTAINER_TYPES:
                repeats.count(value)
            stack.append(value)
        elif op == "BINGET":
            value = memo[next(stream)]
            if type(value) in _CONTAINER_TYPES:
                repeats.count(value)
            stack.append(value)
        elif op == "REDUCE" or op == "NEWOBJ":
            args = stack.pop()
            stack[-1] = objects.called(stack[-1], args)
        elif op == "BININT2":
            stack.append(next(stream) | next(stream) << 8)
        elif op == "BININT1":
            stack.append(next(stream))
        elif op == "MARK":
            marks.append(stack)
            stack = []
        elif op == "TUPLE1":
            stack[-1] = (stack[-1],)
        elif op == "EMPTY_TUPLE":
            stack.append(())
        elif op == "EMPTY_DICT":
            stack.append({})
        elif op == "SETITEMS":
            items = stack
            stack = marks.pop()
            _set_items(stack[-1], items, repeats)
        elif op == "BUILD":
            state = stack.pop()
            objects.built(stack[-1], state)
        elif op == "TUPLE3":
            stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
        elif op == "LONG_BINPUT":
            slot = next(stream) | next(stream) << 8 | next(stream) << 16 | next(stream) << 24
            memo = _put(memo, slot, stack[-1])
        elif op == "BININT":
            number = next(stream) | next(stream) << 8 | next(stream) << 16 | next(stream) << 24
            stack.append(number if number < 1 << 31 else number - (1 << 32))
        elif op == "TUPLE":
            items = stack
            stack = marks.pop()
            stack.append(tuple(items))
        elif op == "TUPLE2":
            stack[-2:] = [(stack[-2], stack[-1])]
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
        elif op in _SIZED:
            width, decode = _SIZED[op]
            length = next(stream) if width == 1 else int.from_bytes(_take(stream, width), "little")
            stack.append(decode(_take(stream, length)))
        elif op == "BINPUT":
            memo = _put(memo, next(stream), stack[-1])
        elif op == "BINPERSID":
            stack[-1] = objects.persistent(stack[-1])
        elif op == "EMPTY_LIST":
            stack.append([])
        elif op == "APPEND":
            value = stack.pop()
            _append(stack[-1], [value], repeats)
        elif op in {"APPENDS", "ADDITEMS"}:
            items = stack
            stack = marks.pop()
            _append(stack[-1], items, repeats)
        elif op == "SETITEM":
            _set_items(stack[-3], stack[-2:], repeats)
            del stack[-2:]
        elif op == "NEWOBJ_EX":
            stack.pop()  # the keywords
            args = stack.pop()
            stack[-1] = objects.called(stack[-1], args)
        elif op == "BINFLOAT":
            stack += _FLOAT.unpack(_take(stream, _FLOAT.size))
        elif op == "GLOBAL":
            module = _line(stream)
            name = _line(stream)
            stack.append(objects.named(f"{module}.{name}"))
        elif op == "STACK_GLOBAL":
            stack[-2:] = [objects.named(".".join((stack[-2], stack[-1])))]
        elif op == "EMPTY_SET":
            stack.append(objects.named("builtins.set"))
        elif op == "FROZENSET":
            stack = marks.pop()
            stack.append(objects.named("builtins.set"))
        elif op == "POP_MARK":
            stack = marks.pop()
        elif op == "POP":
            stack.pop()
        elif op == "PROTO":
            next(stream)
        elif op == "FRAME":
            _take(stream, 8)
        elif op == "STOP":
            return stack.pop()
        else:
            raise ValueError(f"opcode {op}")
    raise EOFError("the pickle is cut short")


def _take(stream: Iterator[int], count: int) -> bytes:
    """The next bytes. Where there are fewer, the stream has ended, and so the pickle has no STOP."""
    return bytes(islice(stream, count))


def _line(stream: Iterator[int]) -> str:
    return bytes(takewhile(lambda byte: byte != _NEWLINE, stream)).decode()


def _put(memo: _Memo, slot: int, value: Any) -> _Memo:
    """The memo, with this value in this slot."""
    if slot == len(memo):
        memo.append(value)
        return memo
    if isinstance(memo, list):
        memo = _SparseMemo(enumerate(memo))
    memo[slot] = value
    return memo


def _set_items(target: Any, items: list[Any], repeats: "_Repeats") -> None:
    """Put alternating keys and values in a dict. A stand-in for any other mapping keeps none."""
    if type(target) is not dict or id(target) in repeats.counted:
        return
    remaining = iter(items)
    for key in remaining:
        if type(key) is not str:
            _check_key(key)
        target[key] = next(remaining)


def _append(target: Any, items: list[Any], repeats: "_Repeats") -> None:
    if type(target) is list and id(target) not in repeats.counted:
        target += items


def _size(value: Any, limit: int, known: Mapping[int, "_Measured"]) -> int:
    """How many values it holds when written out, or some number past the limit. `known` has sizes by id."""
    waiting = [value]
    size = 1
    while waiting and size <= limit:
        item = waiting.pop()
        if not isinstance(item, _CONTAINERS):
            continue
        if id(item) in known:
            size += known[id(item)].contents
        else:
            size += len(item)
            waiting += item.values() if isinstance(item, dict) else item
    return size


def _check_key(key: Any) -> None:
    """Hashing a tuple visits all that it holds, on the C stack."""
    if isinstance(key, tuple) and _size(key, MAX_KEY_NODES, {}) > MAX_KEY_NODES:
        raise LimitError(f"has a key of more than {MAX_KEY_NODES} values")


class _Measured(NamedTuple):
    contents: int  # how many values
    container: Any  # kept, so that its id is not used again


class _Repeats:
    """Keeps the value, written out as a tree, in proportion to the pickle."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._sizes: dict[int, _Measured] = {}
        # The lists and dicts that were counted, by id. They take no more items, which only a recursive value would add.
        self.counted: dict[int, Any] = {}

    def count(self, container: Any) -> None:
        """Charge for one more use of a container."""
        size = _size(container, self._budget, self._sizes)
        self._budget -= size
        if self._budget < 0:
            raise LimitError(f"repeats more than {MAX_REPEAT} values for each of its bytes")
        if size > _WORTH_KEEPING:
            self._sizes[id(container)] = _Measured(size - 1, container)
        if type(container) is not tuple:
            self.counted[id(container)] = container
