"""Gather a checkpoint's pieces into logical tensors, and prove that they cover each one."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from reshard.checkpoint.shards import locate
from reshard.checkpoint.tensors import TOWER, LogicalTensor, Part, Replica, Stored
from reshard.checkpoint.unknown_keys import likeness
from reshard.containers.blob import Blob, opaque_error
from reshard.containers.sharded import Array
from reshard.dtypes import DTYPES
from reshard.encodings import registry
from reshard.encodings.base import Encoding
from reshard.errors import InputError, some
from reshard.model import Shape
from reshard.pieces import PADDING, Box, Piece, covered, new

# The rules by which more than one format leaves a key behind.
MTP_DROPPED = "MTP layers"
OPTIMIZER_DROPPED = "optimizer state"
DUMMY_HEADS_DROPPED = "dummy attention heads, not checked for zeros"
STATE_DROPPED = "RNG state, FP8 history and other run state"
ROTARY_DROPPED = "rotary tables, which follow from the config"
_RECOMPUTED = {
    r"(rotary|rope)\w*\.(\w*inv_freq|cache)|freqs_(cis|cos|sin)|rope_cache|_?(cos|sin)_cached|cos_sin_cache": (
        ROTARY_DROPPED
    ),
    r"causal_mask|masked_bias|position_ids": "masks and positions, which the model computes again",
}


def recomputed(key: str) -> str | None:
    """The rule that drops this key, if it is a buffer that the model computes again."""
    for pattern, rule in _RECOMPUTED.items():
        if re.search(rf"(^|\.)({pattern})$", key):
            return rule
    return None


class UnknownKeysError(InputError):
    """The checkpoint holds tensors that its model has no place for."""

    def __init__(self, message: str, keys: Sequence[str] = (), missing: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.keys = keys
        self.missing = missing  # the keys of the model that it lacks


class CoverError(InputError):
    """A tensor of the model is missing, misshapen or incomplete."""


class ShapeError(CoverError):
    """A tensor has another shape than its model needs."""

    def __init__(self, message: str, keys: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.keys = keys


@dataclass
class Inventory:
    where: str
    dropped: dict[str, list[str]] = field(default_factory=dict)
    padding: list[Replica] = field(default_factory=list)  # which must be zero
    # Each of these goes by the names of stored tensors, and keeps the format's key beside what it holds.
    _in_parts: dict[str, dict[Box, tuple[Part, str]]] = field(default_factory=dict)
    _in_one_blob: dict[str, tuple[Stored, str]] = field(default_factory=dict)
    _replicas: dict[str, list[Replica]] = field(default_factory=dict)
    _unknown_keys: list[str] = field(default_factory=list)

    def add_whole(self, key: str, blob: Blob, name: str, shape: Shape) -> None:
        """Add a tensor that is all of a blob, row by row. Its one piece is made only when it is asked for."""
        tensor = Stored(blob.dtype, shape, (name, blob))
        if name in self._in_one_blob or name in self._in_parts:
            self.add(key, blob, [tensor.parts[0].piece])
        else:
            self._in_one_blob[name] = tensor, key

    def add(self, key: str, blob: Blob, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            name = piece.tensor
            if name == PADDING:
                continue
            boxes = self._in_parts.get(name)
            if boxes is None:
                boxes = self._start_parts(name)
            part = new(Part, (blob, piece))
            first, first_key = boxes.setdefault(piece.box, (part, key))
            if first is not part and first != part:
                self._add_replica(Replica(part, key, first_key), first)

    def _start_parts(self, name: str) -> dict[Box, tuple[Part, str]]:
        boxes = {}
        if name in self._in_one_blob:
            tensor, key = self._in_one_blob.pop(name)
            boxes = {part.piece.box: (part, key) for part in tensor.parts}
        self._in_parts[name] = boxes
        return boxes

    def _add_replica(self, replica: Replica, first: Part) -> None:
        dtype = replica.part.blob.dtype
        if first.blob.dtype != dtype:
            raise InputError(
                f"{self.where} holds {replica.key!r} in {dtype} and its twin {replica.first_key!r} in "
                f"{first.blob.dtype}. Save them in one type."
            )
        self._replicas.setdefault(first.piece.tensor, []).append(replica)

    def add_array(self, key: str, array: Array, pieces: Iterable[Piece]) -> None:
        if isinstance(array, Blob):
            self.add(key, array, pieces)
            return
        for piece in pieces:
            for blob, part in locate(array, piece):
                self.add(key, blob, (part,))

    def expect_zeros(self, key: str, array: Array, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if piece.tensor != PADDING:
                continue
            located = [(array, piece)] if isinstance(array, Blob) else locate(array, piece)
            self.padding += [Replica(Part(blob, part), key, "") for blob, part in located]

    def drop_dummy_heads(self) -> None:
        """Leave the padding unchecked."""
        for key in dict.fromkeys(replica.key for replica in self.padding):
            self.drop(key, DUMMY_HEADS_DROPPED)
        self.padding = []

    def names(self) -> list[str]:
        return [*self._in_parts, *self._in_one_blob]

    def extent(self, name: str) -> tuple[int, int]:
        """The rows and columns that a tensor's pieces reach."""
        boxes = self._in_parts[name]
        return max(box.bottom for box in boxes), max(box.right for box in boxes)

    def drop(self, key: str, rule: str) -> None:
        self.dropped.setdefault(rule, []).append(key)

    def unknown(self, key: str) -> None:
        """Note a key that is no tensor of the model. It will be refused, unless the model computes it again."""
        if rule := recomputed(key):
            self.drop(key, rule)
        else:
            self._unknown_keys.append(key)

    def describe_unknown(self, keys: Sequence[str], family: str, missing: Sequence[str] = ()) -> str:
        """Name these keys, and say what they look like beside those that have been added."""
        present = {key for _, key in self._in_one_blob.values()}
        for boxes in self._in_parts.values():
            present.update(key for _, key in boxes.values())
        return (
            f"{self.where} holds {some(keys)}, for which reshard knows no place in this {family} model. "
            f"{likeness(keys, present.difference(keys), missing)}"
        )

    def check_shape(self, key: str, shape: Shape, wanted: Shape, file: str = "") -> None:
        if shape == wanted:
            return
        where = f"{self.where}/{file}" if file else self.where
        raise ShapeError(
            f"{key!r} in {where} has the shape {list(shape)}, but the architecture needs "
            f"{list(wanted)}. Use the config that belongs to these weights.",
            [key],
        )

    def tensors(
        self,
        shapes: Mapping[str, Shape],
        family: str,
        key_of: Callable[[str], str],
        tower: bool = True,
        encodings: Mapping[str, Encoding | str] | None = None,
    ) -> dict[str, LogicalTensor]:
        """The logical tensors, once every stored tensor in `shapes` is whole.

        `key_of` gives the format's name for one, for messages. Unless `tower`, all of a vision tower may be absent.
        """
        if not tower and not any(name.startswith(TOWER) for name in self.names()):
            shapes = {name: shape for name, shape in shapes.items() if not name.startswith(TOWER)}
        missing = [name for name in shapes if name not in self._in_one_blob and name not in self._in_parts]
        self._require_known_keys(family, missing, key_of)
        self._require_present(missing, key_of)
        stored = {name: self._whole(name, shape) for name, shape in shapes.items()}
        for name, tensor in stored.items():
            if tensor.dtype not in DTYPES:
                raise opaque_error(f"{key_of(name)!r} in {self.where}", tensor.dtype)
        encoded = self._take_encoded(stored, encodings or {})
        plain = {}
        for name, tensor in stored.items():
            plain[name] = LogicalTensor((tensor,), None, tuple(self._replicas.get(name, ())))
        return plain | encoded

    def _require_known_keys(self, family: str, missing: list[str], key_of: Callable[[str], str]) -> None:
        if not self._unknown_keys:
            return
        unknown = list(dict.fromkeys(self._unknown_keys))
        missing_keys = list(dict.fromkeys(map(key_of, missing)))
        raise UnknownKeysError(self.describe_unknown(unknown, family, missing_keys), unknown, missing_keys)

    def _require_present(self, missing: list[str], key_of: Callable[[str], str]) -> None:
        if not missing:
            return
        remedy = "Copy the whole checkpoint, and check that the config belongs to it."
        if all(name.startswith(TOWER) for name in missing):
            remedy += " If training left the vision tower out, give --fill-from."
        raise CoverError(f"{self.where} lacks {some(dict.fromkeys(map(key_of, missing)))}. {remedy}")

    def _whole(self, name: str, shape: Shape) -> Stored:
        if name in self._in_one_blob:
            return self._in_one_blob[name][0]
        boxes = self._in_parts[name]
        parts = [part for part, _ in boxes.values()]
        _, key = next(iter(boxes.values()))
        if not covered(tuple(boxes), shape):
            raise CoverError(
                f"{key!r} in {self.where} is incomplete: its chunks hold {sum(box.size for box in boxes)} of the "
                f"{math.prod(shape)} values of {name}, or overlap. Copy the whole checkpoint, and check its config."
            )
        if len(parts) > 1 and len({part.blob.dtype for part in parts}) > 1:
            raise InputError(f"The chunks of {key!r} in {self.where} differ in type. Save the checkpoint again.")
        return Stored(parts[0].blob.dtype, shape, parts)

    def _take_encoded(
        self, stored: dict[str, Stored], encodings: Mapping[str, Encoding | str]
    ) -> dict[str, LogicalTensor]:
        """Remove each encoded tensor's components from `stored`, and join them."""
        tensors = {}
        by_name: dict[str, Encoding] = {}  # equal tensors share a recipe only if they share this object
        for name, encoding in encodings.items():
            if isinstance(encoding, str):
                encoding = by_name.setdefault(encoding, registry.named(encoding))
            names = [name + component.suffix for component in encoding.components]
            if names[0] in stored:
                components = tuple([stored.pop(stored_name) for stored_name in names])
                tensors[name] = LogicalTensor(components, encoding, self._replicas_of(names))
        return tensors

    def _replicas_of(self, component_names: list[str]) -> tuple[Replica, ...]:
        if not self._replicas:
            return ()
        replicas = []
        for number, name in enumerate(component_names):
            replicas += [replica._replace(component=number) for replica in self._replicas.get(name, ())]
        return tuple(replicas)
