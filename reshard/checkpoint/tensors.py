"""The record of a logical tensor, and of the stored tensors that hold it."""

import bisect
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from reshard.containers.blob import Blob
from reshard.dtypes import SIZE
from reshard.encodings.base import Encoding
from reshard.model import Shape, matrix
from reshard.ops.base import Formula, Ref
from reshard.pieces import Box, Piece, new

ACTIVATION = "#activation"  # after the key of a scale that a quantised release holds for activations
LORA_A = "#lora_a"  # an adapter's factors, after the name of the tensor that they change
LORA_B = "#lora_b"
TOWER = ("vision.", "projector.")  # the starts of its tensors' names
_FEW_PARTS = 16  # are quicker to try one by one than to index


class Part(NamedTuple):
    blob: Blob
    piece: Piece

    def named(self, name: str) -> "Part":
        if self.piece.tensor == name:
            return self
        return Part(self.blob, self.piece._replace(tensor=name))


class _RowIndex(NamedTuple):
    parts: list[Part]  # by their first rows
    tops: list[int]  # those rows
    height: int  # of the tallest part


class Stored:
    """A matrix as a checkpoint holds it: in parts that cover it exactly once, or as the whole of a blob."""

    __slots__ = ("_index", "_place", "dtype", "shape")

    def __init__(self, dtype: str, shape: Shape, place: list[Part] | tuple[str, Blob]) -> None:
        """`place` is its parts, or its name and the blob that holds it row by row."""
        self.dtype = dtype
        self.shape = shape
        self._place = place
        self._index: _RowIndex | None = None

    @property
    def parts(self) -> list[Part]:
        if isinstance(self._place, list):
            return self._place
        name, blob = self._place
        rows, columns = matrix(self.shape)
        piece = new(Piece, (name, new(Box, (0, rows, 0, columns)), 0, columns, 1))
        return [new(Part, (blob, piece))]

    def named(self, name: str) -> "Stored":
        """The same matrix, with this name in its pieces."""
        if isinstance(self._place, tuple):
            old_name, blob = self._place
            if old_name == name:
                return self
            return Stored(self.dtype, self.shape, (name, blob))
        if not self._place or self._place[0].piece.tensor == name:
            return self
        return Stored(self.dtype, self.shape, [part.named(name) for part in self._place])

    def first_rows(self, rows: int) -> "Stored":
        parts = []
        for part in self.parts:
            piece = within_rows(part.piece, rows)
            if piece is not None:
                parts.append(Part(part.blob, piece))
        return Stored(self.dtype, (rows, *self.shape[1:]), parts)

    def near(self, box: Box) -> list[Part]:
        """At least the parts that overlap the box. Each of hundreds of ranks may hold one."""
        parts = self.parts
        if len(parts) <= _FEW_PARTS:
            return parts
        if self._index is None:
            parts = sorted(parts, key=lambda part: part.piece.box.top)
            tops = [part.piece.box.top for part in parts]
            self._index = _RowIndex(parts, tops, max(part.piece.box.shape[0] for part in parts))
        first = bisect.bisect_right(self._index.tops, box.top - self._index.height)
        stop = bisect.bisect_left(self._index.tops, box.bottom)
        return self._index.parts[first:stop]

    @property
    def layout(self) -> Sequence[tuple[Blob, object]]:
        """Each part's blob, and how it lies there, whatever the tensor's name."""
        if isinstance(self._place, list):
            return [(blob, piece[1:]) for blob, piece in self._place]  # a piece's name comes first
        return ((self._place[1], self.shape),)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * SIZE[self.dtype]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it as plain tuples, which is several times as fast as with named ones."""
        if isinstance(self._place, list):
            rows = [(blob[:], name, box[:], *strides) for blob, (name, box, *strides) in self._place]
            return _unpickled_parts, (self.dtype, self.shape, rows)
        name, blob = self._place
        return _unpickled_blob, (self.shape, name, blob[:])


def _unpickled_parts(dtype: str, shape: Shape, rows: list[tuple[Any, ...]]) -> Stored:
    parts = [Part(new(Blob, blob), Piece(name, new(Box, box), *strides)) for blob, name, box, *strides in rows]
    return Stored(dtype, shape, parts)


def _unpickled_blob(shape: Shape, name: str, fields: tuple[Any, ...]) -> Stored:
    blob = new(Blob, fields)
    return Stored(blob.dtype, shape, (name, blob))


def within_rows(piece: Piece, rows: int) -> Piece | None:
    """What a piece holds of its tensor's first rows, if anything."""
    if piece.box.top >= rows:
        return None
    return piece.part(piece.box._replace(bottom=min(piece.box.bottom, rows)))


class Replica(NamedTuple):
    """A second copy of a part, which must equal the first. With no first key, padding that must be zero."""

    part: Part
    key: str
    first_key: str
    component: int = 0  # of the logical tensor
    overlay: str = ""  # of padding, which has no tensor to say that another store holds it

    @property
    def tied(self) -> bool:
        """Under another name: the two could have been trained apart, so they are always compared."""
        return self.key != self.first_key


class Operand(NamedTuple):
    """A further tensor that an update reads."""

    suffix: str  # after the name of the tensor that is updated, in messages and in reshard.json
    tensor: "LogicalTensor"
    by_row: bool = True  # whether it has a row for each of that one's


class Update(NamedTuple):
    """Something that a job does to a tensor's values."""

    formula: Formula
    operands: tuple[Operand, ...] = ()


class LogicalTensor(NamedTuple):
    """All that is known of one tensor of a model. Its name is its key in `Checkpoint.tensors`, and nothing else."""

    components: tuple[Stored, ...]  # one, or its encoding's codes and scales
    encoding: Encoding | None = None
    replicas: tuple[Replica, ...] = ()
    updates: tuple[Update, ...] = ()  # made in turn
    overlay: str = ""  # the name of the store that holds it, unless that is the checkpoint's own

    @property
    def main(self) -> Stored:
        """Its values as they are stored, or their codes."""
        return self.components[0]

    @property
    def dtype(self) -> str:
        """The type of its stored values, or of their codes."""
        return self.components[0].dtype

    @property
    def is_quantised(self) -> bool:
        return self.encoding is not None and self.encoding.quantised

    def component_names(self, name: str) -> list[str]:
        if self.encoding is None:
            return [name]
        return [name + component.suffix for component in self.encoding.components]

    def with_operands(self, name: str) -> Iterator[tuple[str, "LogicalTensor"]]:
        """Itself under this name, and then every tensor that its updates read."""
        yield name, self
        for update in self.updates:
            for operand in update.operands:
                yield from operand.tensor.with_operands(name + operand.suffix)

    def updated(self, formula: Formula, *operands: Operand) -> "LogicalTensor":
        return self._replace(updates=(*self.updates, Update(formula, operands)))

    def in_overlays(self, overlays: Mapping[str, str]) -> "LogicalTensor":
        """As a tensor of another checkpoint, which knows each of its stores by another name."""
        updates = []
        for formula, operands in self.updates:
            moved = [operand._replace(tensor=operand.tensor.in_overlays(overlays)) for operand in operands]
            updates.append(Update(formula, tuple(moved)))
        return self._replace(overlay=overlays[self.overlay], updates=tuple(updates))

    def first_rows(self, rows: int) -> "LogicalTensor":
        """Without its other rows. It must not be quantised, since scales do not go by row."""
        replicas = []
        for replica in self.replicas:
            piece = within_rows(replica.part.piece, rows)
            if piece is not None:
                replicas.append(replica._replace(part=Part(replica.part.blob, piece)))
        updates = []
        for formula, operands in self.updates:
            updates.append(Update(formula, tuple(_first_rows(operand, rows) for operand in operands)))
        return self._replace(components=(self.main.first_rows(rows),), replicas=tuple(replicas), updates=tuple(updates))


def _first_rows(operand: Operand, rows: int) -> Operand:
    if not operand.by_row:
        return operand
    return operand._replace(tensor=operand.tensor.first_rows(rows))


class Owner(NamedTuple):
    """The logical tensor of which a stored one is a component."""

    name: str
    tensor: LogicalTensor
    component: int
    root: str  # the checkpoint's tensor that it is, or that it updates


class StoredView:
    """Logical tensors as the stored ones that a job reads. This is where those get their names."""

    def __init__(self, logical: Mapping[str, LogicalTensor]) -> None:
        self.logical = logical

    @functools.cached_property
    def tensors(self) -> dict[str, Stored]:
        stored = {}
        for name, tensor in self._with_operands():
            if tensor.encoding is None:
                stored[name] = tensor.components[0].named(name)
                continue
            for kind, component in zip(tensor.encoding.components, tensor.components, strict=True):
                stored_name = name + kind.suffix
                stored[stored_name] = component.named(stored_name)
        return stored

    @functools.cached_property
    def replicas(self) -> list[Replica]:
        replicas = []
        for name, tensor in self._with_operands():
            for replica in tensor.replicas:
                part = replica.part.named(tensor.component_names(name)[replica.component])
                replicas.append(replica if part is replica.part else replica._replace(part=part))
        return replicas

    @functools.cached_property
    def owners(self) -> dict[str, Owner]:
        owners = {}
        for root, root_tensor in self.logical.items():
            for name, tensor in root_tensor.with_operands(root):
                for component, stored_name in enumerate(tensor.component_names(name)):
                    owners[stored_name] = Owner(name, tensor, component, root)
        return owners

    def _with_operands(self) -> Iterator[tuple[str, LogicalTensor]]:
        for name, tensor in self.logical.items():
            if tensor.updates:
                yield from tensor.with_operands(name)
            else:  # nearly all, and a generator for each would be slow
                yield name, tensor


class Lookup(Protocol):
    def __getitem__(self, ref: Ref, /) -> Stored: ...


@dataclass(frozen=True)
class Sources:
    """The stored tensors of each of a job's sources."""

    tensors: Mapping[str, Mapping[str, Stored]]

    def __getitem__(self, ref: Ref) -> Stored:
        return self.tensors[ref.source][ref.tensor]
