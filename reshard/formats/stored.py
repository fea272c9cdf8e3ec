"""Gather a checkpoint's pieces into logical tensors, and prove that they cover each one."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from reshard.containers.blob import Blob
from reshard.dtypes import SIZE
from reshard.errors import InputError, some
from reshard.model import Shape, matrix
from reshard.pieces import PADDING, Box, Piece, tiles

LORA_A, LORA_B = "#lora_a", "#lora_b"  # an adapter's factors, after the name of the tensor that they change
# The rules by which more than one format leaves a key behind.
MTP_DROPPED = "MTP layers"
OPTIMIZER_DROPPED = "optimizer state"
DUMMY_HEADS_DROPPED = "dummy attention heads, not checked for zeros"
STATE_DROPPED = "RNG state, FP8 history and other run state"


class Part(NamedTuple):
    blob: Blob
    piece: Piece


class Stored(NamedTuple):
    """A logical tensor as a checkpoint holds it."""

    dtype: str
    shape: Shape
    parts: list[Part]  # they cover it exactly once

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * SIZE[self.dtype]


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
    _unknown: list[str] = field(default_factory=list)

    def add(self, key: str, blob: Blob, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if piece.tensor != PADDING:
                part = Part(blob, piece)
                first, first_key = self._found.setdefault(piece.tensor, {}).setdefault(piece.box, (part, key))
                if first is not part and first != part:
                    if first.blob.dtype != blob.dtype:
                        raise InputError(
                            f"{self.where} holds {key!r} in {blob.dtype} and its twin {first_key!r} in "
                            f"{first.blob.dtype}. Save them in one type."
                        )
                    self.replicas.append(Replica(part, key, first_key))

    def expect_zeros(self, key: str, blob: Blob, pieces: Iterable[Piece]) -> None:
        self.replicas += [Replica(Part(blob, piece), key, "") for piece in pieces if piece.tensor == PADDING]

    def names(self) -> list[str]:
        return list(self._found)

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

    def tensors(self, shapes: Mapping[str, Shape], family: str, key_of: Callable[[str], str]) -> dict[str, Stored]:
        """The tensors, once every one is whole. `key_of` gives the format's name for a tensor, for messages."""
        if self._unknown:
            raise InputError(
                f"{self.where} holds {some(dict.fromkeys(self._unknown))}, which a {family} model with this config "
                "does not have. Use the config that belongs to these weights, or remove what the model does not use."
            )
        if missing := [name for name in shapes if name not in self._found]:
            raise InputError(
                f"{self.where} lacks {some(dict.fromkeys(map(key_of, missing)))}. "
                "Copy the whole checkpoint, and check that the config belongs to it."
            )
        return {name: self._whole(name, shape) for name, shape in shapes.items()}

    def _whole(self, name: str, shape: Shape) -> Stored:
        found = self._found[name]
        parts = [part for part, _ in found.values()]
        key = next(iter(found.values()))[1]
        whole = Box.whole(*matrix(shape))
        if not tiles(list(found), whole):
            raise InputError(
                f"{key!r} in {self.where} is incomplete: its chunks hold {sum(box.size for box in found)} of the "
                f"{whole.size} values of {name}, or overlap. Copy the whole checkpoint, and check its config."
            )
        if len(parts) > 1 and len({part.blob.dtype for part in parts}) > 1:
            raise InputError(f"The chunks of {key!r} in {self.where} differ in type. Save the checkpoint again.")
        return Stored(parts[0].blob.dtype, shape, parts)
