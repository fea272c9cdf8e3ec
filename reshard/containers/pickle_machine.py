"""Step through a pickle's opcodes, building only plain values.

Python's own unpickler can be told to import nothing, but a few bytes can still make it allocate gigabytes for its memo,
overflow the C stack on a deep tuple, or hash a tuple that doubles at each level. This one refuses those.
"""

import struct
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from reshard.containers.blob import LimitError

MAX_KEY_NODES = 256
MAX_REPEAT = 16  # what shared containers may add up to, in values for each byte of the pickle
_WORTH_KEEPING = 8  # the size of a container this large is not counted twice
_CONTAINERS = (tuple, list, dict)
_I32, _U32, _F64 = (struct.Struct(form).unpack_from for form in ("<i", "<I", ">d"))
_CONSTANTS: dict[int, Any] = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _old_text(raw: bytes) -> str:
    return raw.decode("latin1")


def _integer(raw: bytes) -> int:
    return int.from_bytes(raw, "little", signed=True)


# Opcodes that are followed by a length of this many bytes, and then by that many bytes.
_SIZED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    0x8C: (1, _text),
    0x58: (4, _text),
    0x8D: (8, _text),
    0x55: (1, _old_text),
    0x54: (4, _old_text),
    0x43: (1, bytes),
    0x42: (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytes),
    0x8A: (1, _integer),
}


class Objects(Protocol):
    """What stands in for the things that a pickle would import and call."""

    def named(self, dotted: str) -> Any: ...
    def called(self, function: Any, args: tuple[Any, ...]) -> Any: ...
    def built(self, instance: Any, state: Any) -> None: ...
    def persistent(self, pid: Any) -> Any: ...


def run(data: bytes, objects: Objects) -> Any:
    """The pickle's value. One flat loop, with the commonest opcodes first: an index has millions."""
    stack: list[Any] = []
    marks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    shared = _Shared(MAX_REPEAT * len(data))
    at = 0
    while True:
        op = data[at]
        at += 1
        if op in (0x68, 0x6A):  # get
            value = memo[data[at] if op == 0x68 else _U32(data, at)[0]]
            at += 1 if op == 0x68 else 4
            stack.append(shared.again(value) if type(value) in _CONTAINERS else value)
        elif op == 0x94:
            memo[len(memo)] = stack[-1]
        elif op in (0x72, 0x71):  # put
            memo[data[at] if op == 0x71 else _U32(data, at)[0]] = stack[-1]
            at += 1 if op == 0x71 else 4
        elif op == 0x4B:
            stack.append(data[at])
            at += 1
        elif op == 0x4A:
            stack.append(_I32(data, at)[0])
            at += 4
        elif op == 0x28:  # mark
            marks.append(stack)
            stack = []
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
        elif op in (0x52, 0x81, 0x92):  # call a function or a class
            if op == 0x92:
                stack.pop()  # the keywords
            args = stack.pop()
            stack[-1] = objects.called(stack[-1], args)
        elif op in (0x7D, 0x5D):
            stack.append({} if op == 0x7D else [])
        elif op in (0x75, 0x73):  # set items
            items, stack = (stack, marks.pop()) if op == 0x75 else (_take(stack, 2), stack)
            if type(shared.unshared(stack[-1])) is dict:
                keys = [key if type(key) is str else _key(key) for key in items[::2]]
                stack[-1].update(zip(keys, items[1::2], strict=True))
        elif op == 0x62:
            state = stack.pop()
            objects.built(stack[-1], state)
        elif op == 0x74:
            items, stack = stack, marks.pop()
            stack.append(tuple(items))
        elif 0x85 <= op <= 0x87:
            stack.append(tuple(_take(stack, op - 0x84)))
        elif op in _SIZED:
            width, make = _SIZED[op]
            start = at + width
            at = start + int.from_bytes(data[at:start], "little")
            stack.append(make(data[start:at]))
        elif op == 0x4D:
            stack.append(data[at] | data[at + 1] << 8)
            at += 2
        elif op in (0x65, 0x90, 0x61):  # append, or add to a set
            items, stack = (_take(stack, 1), stack) if op == 0x61 else (stack, marks.pop())
            if type(shared.unshared(stack[-1])) is list:
                stack[-1] += items
        elif op == 0x51:
            stack[-1] = objects.persistent(stack[-1])
        elif op == 0x63:
            end = data.index(b"\n", data.index(b"\n", at) + 1)
            stack.append(objects.named(data[at:end].decode().replace("\n", ".")))
            at = end + 1
        elif op == 0x93:
            stack.append(objects.named(".".join(_take(stack, 2))))
        elif op == 0x47:
            stack.append(_F64(data, at)[0])
            at += 8
        elif op in (0x8F, 0x91, 0x31):  # a set, a frozen set, or drop to the mark
            stack = stack if op == 0x8F else marks.pop()
            stack += [objects.named("builtins.set")] * (op != 0x31)
        elif op == 0x30:
            stack.pop()
        elif op in (0x80, 0x95):  # the protocol, or a frame's length
            at += 1 if op == 0x80 else 8
        elif op == 0x2E:
            return stack.pop()
        else:
            raise ValueError(f"opcode {op:#x}")


def _take(stack: list[Any], count: int) -> list[Any]:
    if len(stack) < count:
        raise ValueError("too few values")
    items = stack[-count:]
    del stack[-count:]
    return items


def _size(value: Any, limit: int, known: Mapping[int, tuple[int, Any]]) -> int:
    """How many values it holds when written out, or some number past the limit. `known` has sizes by id."""
    waiting, size = [value], 1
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
