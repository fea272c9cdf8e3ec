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
from reshard.planner.outlines import Fragment, Place, UnitPart, outline
from reshard.planner.recipes import SharedRecipes

OUR_FAULT = "This is a fault in reshard or in the family's definition, and nothing was published. Please report it."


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
        return {f for _, fragments in self.crcs for f in fragments} - {fill.fragment for fill in self.fills}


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
        wants = (
            reads.Want(self.ops[piece.tensor], piece.box, (number, fill, piece))
            for number, output in enumerate(self.outputs)
            for fill in output.fills
            for piece in fill.pieces
            if piece.tensor != PADDING
        )
        return reads.schedule(wants, self.stored, budget.reads)


class Units(Sequence[Unit]):
    """A plan's units. The driver holds only their outlines, and whoever runs one derives it from its number."""

    def __init__(self, files: list[OutFile], recipes: SharedRecipes, stored: Sources, budget: Budget) -> None:
        self._files = files
        self._recipes = recipes
        self._stored = stored
        self._budget = budget
        self.measured: measures.Measured = {}
        self.outlines, self.first_closing, self._numbers, self.counted = outline(files, budget)

    def __len__(self) -> int:
        return len(self.outlines)

    def __getitem__(self, number: Any) -> Any:
        outputs = [self._output(part) for part in self.outlines[number]]
        names = dict.fromkeys(p.tensor for output in outputs for fill in output.fills for p in fill.pieces)
        ops = {name: measures.given(self._recipes[name].op, self.measured) for name in names if name != PADDING}
        needed = {ref: self._stored[ref] for op in ops.values() for ref in op.inputs}
        return Unit(outputs, ops, needed, number >= self.first_closing)

    def read_costs(self) -> tuple[int, int]:
        """Bytes and requests. Units that are made alike, from bytes that lie alike, are scheduled once."""
        counts: dict[object, list[int]] = {}
        for number in range(len(self)):
            counts.setdefault(self._likeness(number), [number, 0])[1] += 1
        size = requests = 0
        for number, count in counts.values():
            for batch in self[number].batches(self._budget):
                cost = batch.cost()
                size = size + count * cost[0]
                requests = requests + count * cost[1]
        return size, requests

    @functools.cached_property
    def fingerprint(self) -> str:
        places = [[(part.size, part.places) for part in unit] for unit in self.outlines]
        return hashlib.sha256(json.dumps(places, check_circular=False).encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        files = [(path, [section[:] for section in sections], whole) for path, sections, whole in self._files]
        return (
            _derived,
            (files, self._recipes, self._stored, self._budget, self.fingerprint),
            {"measured": self.measured},
        )

    def _output(self, part: UnitPart) -> Output:
        output = Output(part.size, part.checksummed, places=part.places)
        at = 0
        pending = [[*run] for run in part.pending]
        for position, (extent, start, stop) in enumerate(part.spans):
            if isinstance(extent, OutArray):
                fragment = Fragment(self._numbers.get(extent, -1 - position), start, stop)
                size = SIZE[extent.dtype]
                pieces = extent.pieces
                if stop - start < extent.size:
                    pieces = [part for piece in pieces for part in piece.between(start // size, stop // size)]
                    if sum(piece.box.size for piece in pieces) * size != stop - start:
                        raise InputError(f"A part of {part.places[0].path} would not be written whole. {OUR_FAULT}")
                output.fills.append(Fill(at, extent.dtype, fragment, pieces, position not in part.replicas))
                if start == 0 or not pending:
                    pending.append([])
                pending[-1].append(fragment)
            elif isinstance(extent, Directory):
                output.literals.append((at, extent.data))
                output.crcs += [(at + where, run) for where, run in zip(extent.crc_at, pending, strict=True)]
                pending = []
            else:
                output.literals.append((at, extent[start:stop]))
            at += stop - start
        return output

    def _likeness(self, number: int) -> object:
        """All that a unit's reads depend on: no names, and of offsets only their order and the small gaps."""
        traits: list[object] = []
        names: dict[str, int] = {}
        for part in self.outlines[number]:
            for extent, start, stop in part.arrays():
                traits += id(extent.geometry), start, stop
                for piece in extent.geometry:
                    if piece[0]:
                        traits.append(names.setdefault(extent.prefix + piece[0], len(names)))
        blobs = []
        tensors = self._stored.tensors
        recipes = self._recipes
        for name in names:
            traits.append(id(recipes.patterns[name]))
            for source, tensor in recipes.inputs(name):
                for blob, within in tensors[source][tensor].layout:
                    blobs.append((source, blob[0], blob[1], len(traits), blob[2]))
                    traits.append((within, blob[2:7]))
        blobs.sort()
        file = ("", "")
        end = 0
        for source, path, offset, position, length in blobs:
            apart = file != (source, path) or offset - end > reads.GAP
            traits += position, None if apart else offset - end
            file = (source, path)
            end = offset + length if apart else max(end, offset + length)
        return tuple(traits)


def _derived(files: list[Any], recipes: SharedRecipes, stored: Sources, budget: Budget, fingerprint: str) -> Units:
    named = [new(OutFile, (path, [new(FileSection, s) for s in sections], whole)) for path, sections, whole in files]
    units = Units(named, recipes, stored, budget)
    if units.fingerprint != fingerprint:
        raise InputError(
            "A node plans this conversion otherwise than the driver. Install the same reshard on every node."
        )
    return units
