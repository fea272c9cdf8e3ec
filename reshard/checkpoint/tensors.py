"""Gather a checkpoint's pieces into logical tensors, and prove that they cover each one."""

import bisect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from reshard.checkpoint.shards import locate
from reshard.containers.blob import Blob
from reshard.containers.sharded import Array
from reshard.dtypes import SIZE
from reshard.errors import InputError, some
from reshard.model import Shape, matrix
from reshard.ops.base import Ref
from reshard.ops.lora import LORA_A as LORA_A
from reshard.ops.lora import LORA_B as LORA_B
from reshard.pieces import PADDING, Box, Piece, covered, new

ACTIVATION = "#activation"  # after the key of a scale that a quantised release holds for activations
# The rules by which more than one format leaves a key behind.
MTP_DROPPED = "MTP layers"
OPTIMIZER_DROPPED = "optimizer state"
DUMMY_HEADS_DROPPED = "dummy attention heads, not checked for zeros"
STATE_DROPPED = "RNG state, FP8 history and other run state"
ROTARY_DROPPED = "rotary tables, which follow from the config"
TOWER = ("vision.", "projector.")  # the starts of its tensors' names
_FEW = 16


class UnknownKeysError(InputError):
    """The checkpoint holds tensors that its model does not have."""


class Part(NamedTuple):
    blob: Blob
    piece: Piece


class Stored:
    """A logical tensor as a checkpoint holds it: in parts that cover it exactly once, or as the whole of a blob."""

    __slots__ = ("_held", "_index", "dtype", "shape")

    def __init__(self, dtype: str, shape: Shape, held: list[Part] | tuple[str, Blob]) -> None:
        self.dtype = dtype
        self.shape = shape
        self._held = held
        self._index: tuple[list[Part], list[int], int] | None = None

    @property
    def parts(self) -> list[Part]:
        if isinstance(self._held, list):
            return self._held
        (name, blob) = self._held
        (rows, columns) = matrix(self.shape)
        return [Part(blob, Piece(name, Box.whole(rows, columns), 0, columns, 1))]

    def named(self, name: str) -> "Stored":
        if isinstance(self._held, tuple):
            return Stored(self.dtype, self.shape, (name, self._held[1]))
        if self._held[0].piece.tensor == name:
            return self
        return Stored(self.dtype, self.shape, [Part(blob, new(Piece, (name, *rest[1:]))) for blob, rest in self._held])

    def near(self, box: Box) -> list[Part]:
        """At least the parts that overlap the box. Each of hundreds of ranks may hold one."""
        if len(parts := self.parts) <= _FEW:
            return parts
        if self._index is None:
            parts = sorted(parts, key=lambda part: part.piece.box.top)
            self._index = parts, [p.piece.box.top for p in parts], max(p.piece.box.shape[0] for p in parts)
        parts, tops, height = self._index
        return parts[bisect.bisect_right(tops, box.top - height) : bisect.bisect_left(tops, box.bottom)]

    @property
    def layout(self) -> Sequence[tuple[Blob, object]]:
        """Each part's blob, and how it lies there, whatever the tensor's name."""
        if isinstance(self._held, list):
            return [(blob, piece[1:]) for blob, piece in self._held]
        return ((self._held[1], self.shape),)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * SIZE[self.dtype]

    def __reduce__(self) -> tuple[Any, ...]:
        """As plain tuples, which pickle several times as fast as named ones."""
        if isinstance(held := self._held, list):
            return _in_parts, (self.dtype, self.shape, [(b[:], p[0], p[1][:], *p[2:]) for b, p in held])
        return _in_one, (self.shape, held[0], held[1][:])


def _in_parts(dtype: str, shape: Shape, rows: list[tuple[Any, ...]]) -> Stored:
    parts = [Part(new(Blob, blob), Piece(name, new(Box, box), *place)) for blob, name, box, *place in rows]
    return Stored(dtype, shape, parts)


def _in_one(shape: Shape, name: str, blob: tuple[Any, ...]) -> Stored:
    return Stored(blob[3], shape, (name, new(Blob, blob)))


class Lookup(Protocol):
    def __getitem__(self, ref: Ref, /) -> Stored: ...


@dataclass(frozen=True)
class Sources:
    """The tensors of each of a job's sources."""

    tensors: Mapping[str, Mapping[str, Stored]]

    def __getitem__(self, ref: Ref) -> Stored:
        return self.tensors[ref[0]][ref[1]]


class Replica(NamedTuple):
    """A second copy of a part, which must equal the first. With no first key, padding that must be zero."""

    part: Part
    key: str
    first_key: str

    @property
    def tied(self) -> bool:
        """Under another name: the two could have been trained apart, so they are always compared."""
        return self.key != self.first_key


@dataclass
class Inventory:
    where: str
    replicas: list[Replica] = field(default_factory=list)
    dropped: dict[str, list[str]] = field(default_factory=dict)
    _found: dict[str, dict[Box, tuple[Part, str]]] = field(default_factory=dict)
    _plain: dict[str, tuple[Stored, str]] = field(default_factory=dict)  # those that `add_whole` alone has added
    _unknown: list[str] = field(default_factory=list)

    def add_whole(self, key: str, blob: Blob, name: str, shape: Shape) -> None:
        """A tensor that is all of a blob, row by row. Its one piece is made only when it is asked for."""
        tensor = Stored(blob.dtype, shape, (name, blob))
        if name in self._plain or name in self._found:
            self.add(key, blob, [tensor.parts[0].piece])
        else:
            self._plain[name] = tensor, key

    def add(self, key: str, blob: Blob, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if (name := piece[0]) != PADDING:
                if (held := self._found.get(name)) is None:
                    held = self._found[name] = {}
                    if name in self._plain:
                        tensor, earlier = self._plain.pop(name)
                        held.update((part.piece.box, (part, earlier)) for part in tensor.parts)
                part = new(Part, (blob, piece))
                first, first_key = held.setdefault(piece[1], (part, key))
                if first is not part and first != part:
                    if first.blob.dtype != blob.dtype:
                        raise InputError(
                            f"{self.where} holds {key!r} in {blob.dtype} and its twin {first_key!r} in "
                            f"{first.blob.dtype}. Save them in one type."
                        )
                    self.replicas.append(Replica(part, key, first_key))

    def add_array(self, key: str, array: Array, pieces: Iterable[Piece]) -> None:
        if isinstance(array, Blob):
            self.add(key, array, pieces)
            return
        for piece in pieces:
            for blob, part in locate(array, piece):
                self.add(key, blob, (part,))

    def expect_zeros(self, key: str, blob: Blob, pieces: Iterable[Piece]) -> None:
        self.replicas += [Replica(Part(blob, piece), key, "") for piece in pieces if piece.tensor == PADDING]

    def names(self) -> list[str]:
        return [*self._found, *self._plain]

    def extent(self, name: str) -> tuple[int, int]:
        """The rows and columns that a tensor's pieces reach."""
        return max(box.bottom for box in self._found[name]), max(box.right for box in self._found[name])

    def drop(self, key: str, rule: str) -> None:
        self.dropped.setdefault(rule, []).append(key)

    def unknown(self, key: str) -> None:
        self._unknown.append(key)

    def check_shape(self, key: str, found: Shape, wanted: Shape, file: str = "") -> None:
        if found != wanted:
            raise InputError(
                f"{key!r} in {self.where}{file and '/'}{file} has the shape {list(found)}, but the architecture needs "
                f"{list(wanted)}. Use the config that belongs to these weights."
            )

    def tensors(
        self, shapes: Mapping[str, Shape], family: str, key_of: Callable[[str], str], tower: bool = True
    ) -> dict[str, Stored]:
        """The tensors, once every one is whole. `key_of` gives the format's name for a tensor, for messages.

        Unless `tower`, all of a vision tower may be absent.
        """
        if not tower and not any(name.startswith(TOWER) for name in self.names()):
            shapes = {name: shape for name, shape in shapes.items() if not name.startswith(TOWER)}
        if self._unknown:
            raise UnknownKeysError(
                f"{self.where} holds {some(dict.fromkeys(self._unknown))}, which a {family} model with this config "
                "does not have. Use the config that belongs to these weights, or remove what the model does not use."
            )
        if missing := [name for name in shapes if name not in self._plain and name not in self._found]:
            raise InputError(
                f"{self.where} lacks {some(dict.fromkeys(map(key_of, missing)))}. "
                "Copy the whole checkpoint, and check that the config belongs to it."
                + " If training left the vision tower out, give --fill-from."
                * all(n.startswith(TOWER) for n in missing)
            )
        return {name: self._whole(name, shape) for name, shape in shapes.items()}

    def _whole(self, name: str, shape: Shape) -> Stored:
        if plain := self._plain.get(name):
            return plain[0]
        found = self._found[name]
        parts = [part for part, _ in found.values()]
        key = next(iter(found.values()))[1]
        if not covered(tuple(found), shape):
            raise InputError(
                f"{key!r} in {self.where} is incomplete: its chunks hold {sum(box.size for box in found)} of the "
                f"{math.prod(shape)} values of {name}, or overlap. Copy the whole checkpoint, and check its config."
            )
        if len(parts) > 1 and len({part.blob.dtype for part in parts}) > 1:
            raise InputError(f"The chunks of {key!r} in {self.where} differ in type. Save the checkpoint again.")
        return Stored(parts[0].blob.dtype, shape, parts)
