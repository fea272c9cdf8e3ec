"""Copy a torch.save file without its large tensors. Every other value stays as it was pickled, whatever its class."""

import pickle
import pickletools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reshard.containers import pickler, torchzip
from reshard.storage import FileInfo, Reader

MAX_KEPT = 64 << 20  # bytes of tensors that stay, which are read whole
_PUTS = ("BINPUT", "LONG_BINPUT")
_GETS = ("BINGET", "LONG_BINGET")


class _Opcode(NamedTuple):
    name: str
    value: Any  # its argument, or the one that it fetches from the memo
    start: int


class _Unremembered(pickler.Memo):
    """Writes each value in full, and so leaves the memo of the pickle around it alone."""

    def remembered(self, value: Any) -> bytes:
        return b""


def hollowed(store: Reader, path: str, info: FileInfo, emptied: Mapping[str, str]) -> bytes | None:
    """The file with an empty tensor for each view of these storages, given with their types.

    None if it is not laid out as torch.save's default is, or if too much would stay.
    """
    raw = torchzip.read_raw(store, path, info)
    storages = {name.removeprefix("data/"): record for name, record in raw.records.items() if name.startswith("data/")}
    kept = {key: record for key, record in storages.items() if key not in emptied}
    if sum(record.size for record in kept.values()) > MAX_KEPT or not raw.pickled.startswith(pickle.PROTO + b"\2"):
        return None
    try:
        pickled = b"".join(_spliced(raw.pickled, emptied))
    except (LookupError, ValueError):
        return None
    version = info.version or None
    records = [(key, bytes(store.read(path, *record, version)) if record.size else b"") for key, record in kept.items()]
    records += [(_empty_key(dtype), b"") for dtype in sorted(set(emptied.values()))]
    return torchzip.small_archive(pickler.Opcodes(pickled[2:-1]), records)


def _empty_key(dtype: str) -> str:
    return f"empty_{dtype}"


def _spliced(pickled: bytes, emptied: Mapping[str, str]) -> Iterator[bytes]:
    """A tensor's arguments are still made, since later values refer to their parts. They are then thrown away."""
    ops = _ops(pickled)
    done = 0
    for number, op in enumerate(ops):
        if op.name != "BINPERSID":
            continue
        key = ops[number - 4].value  # a storage's id ends in its key, its device, its size and TUPLE
        if key not in emptied:
            continue
        call = _call_around(ops, number)
        empty = pickler.tensor(_empty_key(emptied[key]), emptied[key], (0,))
        yield pickled[done : op.start]
        yield pickled[op.start + 1 : call.start]
        yield pickle.POP + pickle.POP + _Unremembered().encode(empty)
        done = call.start + 1
    yield pickled[done:]


def _ops(pickled: bytes) -> list[_Opcode]:
    """The opcodes, but for those that only fill the memo."""
    ops: list[_Opcode] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, start in pickletools.genops(pickled):
        if opcode.name in _PUTS:
            memo[argument] = ops[-1].value
        else:
            ops.append(_Opcode(opcode.name, memo[argument] if opcode.name in _GETS else argument, start or 0))
    return ops


def _call_around(ops: list[_Opcode], number: int) -> _Opcode:
    """The REDUCE that makes a tensor of the storage at this opcode."""
    depth = 1
    while depth:
        number += 1
        if ops[number].name == "MARK":
            depth += 1
        elif ops[number].name in ("TUPLE", "SETITEMS", "APPENDS"):
            depth -= 1
    if ops[number + 1].name != "REDUCE":
        raise ValueError("a tensor has attributes")
    return ops[number + 1]
