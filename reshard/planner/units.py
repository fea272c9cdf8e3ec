"""Units: the parts of target files that draw on the same source rows, so that those are read once."""

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reshard.checkpoint.target import Directory, FileSection, OutArray, OutFile
from reshard.checkpoint.tensors import Sources, Stored
from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.ops.base import Op, Ref
from reshard.pieces import PADDING, Piece, new
from reshard.planner import measures, reads
from reshard.planner.budget import Budget
from reshard.planner.crossings import Crossings
from reshard.planner.outlines import Fragment, Place, UnitPart, outline
from reshard.planner.recipes import SharedRecipes

OUR_FAULT = "This is a fault in reshard or in the family's definition, and nothing was published. Please report it."
# A blob's source, path and offset, its position among a unit's traits, and its length. A plain tuple, for speed.
_BlobPlace = tuple[str, str, int, int, int]


class Fill(NamedTuple):
    """A fragment of an array, at a place in an output."""

    at: int
    dtype: str
    fragment: Fragment
    pieces: list[Piece]
    counted: bool  # false for a replica, so that each element enters its tensor's digest once


@dataclass(slots=True)
class Output:
    """Bytes that are made once, and written to each file that holds them."""

    size: int
    checksummed: bool
    literals: list[tuple[int, bytes]] = field(default_factory=list)
    fills: list[Fill] = field(default_factory=list)
    crcs: list[tuple[int, list[Fragment]]] = field(default_factory=list)  # where each array's CRC goes
    places: list[Place] = field(default_factory=list)

    @property
    def foreign_fragments(self) -> set[Fragment]:
        """The fragments whose CRC it needs from other outputs."""
        needed: set[Fragment] = set()
        for _, fragments in self.crcs:
            needed.update(fragments)
        return needed - {fill.fragment for fill in self.fills}


class Unit(NamedTuple):
    outputs: list[Output]
    ops: dict[str, Op]
    stored: dict[Ref, Stored]
    closing: bool  # it writes zip directories, so it runs after the units that write the arrays

    @property
    def size(self) -> int:
        return sum(output.size for output in self.outputs)

    @property
    def write_bytes(self) -> int:
        return sum(output.size * len(output.places) for output in self.outputs)

    def batches(self, budget: Budget) -> Iterator[reads.Batch]:
        """The reads. Each move's purpose is its output's number, its fill and its piece."""
        return reads.schedule(self._wants(), self.stored, budget.reads)

    def _wants(self) -> Iterator[reads.Want]:
        for number, output in enumerate(self.outputs):
            for fill in output.fills:
                for piece in fill.pieces:
                    if piece.tensor != PADDING:
                        yield new(reads.Want, (self.ops[piece.tensor], piece.box, (number, fill, piece)))


class Units(Sequence[Unit]):
    """A plan's units. The driver holds only their outlines, and whoever runs one derives it from its number."""

    def __init__(self, files: list[OutFile], recipes: SharedRecipes, stored: Sources, budget: Budget) -> None:
        self._files = files
        self._recipes = recipes
        self._stored = stored
        self._budget = budget
        self.measured: measures.Measured = {}
        outlined = outline(files, budget, Crossings(recipes, stored))
        self.outlines, self.first_closing, self._numbers, self.counted, self.cramped = outlined

    def __len__(self) -> int:
        return len(self.outlines)

    def __getitem__(self, number: Any) -> Any:
        outputs = [self._output(part) for part in self.outlines[number]]
        ops = {name: measures.given(self._recipes.op(name), self.measured) for name in _tensors_in(outputs)}
        needed = {ref: self._stored[ref] for op in ops.values() for ref in op.inputs}
        return Unit(outputs, ops, needed, number >= self.first_closing)

    def read_costs(self) -> reads.ReadCost:
        """What all of them read. Units that are made alike, from bytes that lie alike, are scheduled once."""
        alike: dict[object, list[int]] = {}
        for number in range(len(self)):
            alike.setdefault(self._likeness(number), []).append(number)
        size = 0
        requests = 0
        for numbers in alike.values():
            for batch in self[numbers[0]].batches(self._budget):
                cost = batch.cost()
                size += len(numbers) * cost.bytes
                requests += len(numbers) * cost.requests
        return reads.ReadCost(size, requests)

    @functools.cached_property
    def fingerprint(self) -> str:
        places = [[(part.size, part.places) for part in unit] for unit in self.outlines]
        return hashlib.sha256(json.dumps(places, check_circular=False).encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        """A node derives the outlines again. The files go as plain tuples, which pickle faster than named ones."""
        files = [(path, [section[:] for section in sections], precut) for path, sections, precut in self._files]
        arguments = (files, self._recipes, self._stored, self._budget, self.fingerprint)
        return _derived, arguments, {"measured": self.measured}

    def _output(self, part: UnitPart) -> Output:
        output = Output(part.size, part.checksummed, places=part.places)
        at = 0
        replicas = set(part.replicas)
        pending = [list(fragments) for fragments in part.pending]
        for position, (extent, start, stop) in enumerate(part.spans):
            if isinstance(extent, OutArray):
                fragment = new(Fragment, (self._numbers.get(extent, -1 - position), start, stop))
                pieces = _pieces_between(extent, start, stop, part.places[0].path)
                output.fills.append(new(Fill, (at, extent.dtype, fragment, pieces, position not in replicas)))
                if start == 0 or not pending:
                    pending.append([])
                pending[-1].append(fragment)
            elif isinstance(extent, Directory):
                output.literals.append((at, extent.data))
                output.crcs += [
                    (at + offset, fragments) for offset, fragments in zip(extent.crc_at, pending, strict=True)
                ]
                pending = []
            else:
                output.literals.append((at, extent[start:stop]))
            at += stop - start
        return output

    def _likeness(self, number: int) -> object:
        """All that a unit's reads depend on: no names, and of offsets only their order and the small gaps."""
        traits: list[object] = []
        names: dict[str, int] = {}  # each tensor, by the order in which the unit meets them
        for part in self.outlines[number]:
            for array, start, stop in part.arrays():
                traits += id(array.geometry), start, stop
                for piece in array.geometry:
                    if piece.tensor != PADDING:
                        traits.append(names.setdefault(array.prefix + piece.tensor, len(names)))
        places: list[_BlobPlace] = []
        tensors = self._stored.tensors
        for name in names:
            traits.append(id(self._recipes.shared[name]))
            for source, tensor in self._recipes.inputs(name):
                for blob, within in tensors[source][tensor].layout:
                    places.append((source, blob.path, blob.offset, len(traits), blob.length))
                    traits.append((within, blob.length, blob.dtype, blob.shape, blob.strides, blob.item))
        return (*traits, *_order_and_gaps(places))


def _order_and_gaps(places: list[_BlobPlace]) -> list[object]:
    """Each blob's position, in the order of their bytes, with its distance from the one before if that is small."""
    traits: list[object] = []
    file = ("", "")
    end = 0
    for source, path, offset, position, length in sorted(places):
        if file != (source, path) or offset - end > reads.GAP:
            traits += position, None
            file = (source, path)
            end = offset + length
        else:
            traits += position, offset - end
            end = max(end, offset + length)
    return traits


def _tensors_in(outputs: list[Output]) -> list[str]:
    names = []
    for output in outputs:
        for fill in output.fills:
            names += [piece.tensor for piece in fill.pieces if piece.tensor != PADDING]
    return list(dict.fromkeys(names))


def _pieces_between(array: OutArray, start: int, stop: int, path: str) -> list[Piece]:
    """The pieces that fill these bytes of an array."""
    if stop - start == array.size:
        return array.pieces
    size = SIZE[array.dtype]
    pieces = [part for piece in array.pieces for part in piece.between(start // size, stop // size)]
    if sum(piece.box.size for piece in pieces) * size != stop - start:
        raise InputError(f"A part of {path} would not be written whole. {OUR_FAULT}")
    return pieces


def _derived(files: list[Any], recipes: SharedRecipes, stored: Sources, budget: Budget, fingerprint: str) -> Units:
    named = []
    for path, sections, precut in files:
        named.append(new(OutFile, (path, [new(FileSection, section) for section in sections], precut)))
    units = Units(named, recipes, stored, budget)
    if units.fingerprint != fingerprint:
        raise InputError(
            "A node plans this conversion otherwise than the driver. Install the same reshard on every node."
        )
    return units
