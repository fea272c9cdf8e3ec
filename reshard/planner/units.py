"""Units: the parts of target files that draw on the same source rows, so that those are read once."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from reshard.dtypes import SIZE
from reshard.formats.stored import Stored
from reshard.formats.target import Array, Directory, OutFile
from reshard.ops.base import Op, Ref
from reshard.pieces import PADDING, Box, Piece
from reshard.planner import cuts, reads
from reshard.planner.budget import Budget
from reshard.planner.recipes import Recipes


class Fragment(NamedTuple):
    """Bytes of an array, whose CRC goes towards that of the whole."""

    array: int
    start: int
    stop: int


class Fill(NamedTuple):
    """A fragment of an array, at a place in an output."""

    at: int
    dtype: str
    fragment: Fragment
    pieces: list[Piece]
    counted: bool  # false for a replica, so that each element enters its tensor's digest once


class Place(NamedTuple):
    path: str
    offset: int
    part: int  # from 1; 0 when the output is the whole file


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


def make_units(files: list[OutFile], recipes: Recipes, stored: Mapping[Ref, Stored], budget: Budget) -> list[Unit]:
    """The units in a fixed order, closing ones last. They do not depend on the number of workers."""
    gatherer = _Gatherer()
    fan_out = Counter(group for group, _ in {(s.group, id(s.blocks)) for file in files for s in file.sections})
    for file in files:
        gatherer.add(file.path, cuts.cut(file, budget, fan_out))
    units = []
    for closing in (False, True):
        for outputs in _pack(list(gatherer.clusters[closing].values()), budget):
            names = dict.fromkeys(p.tensor for output in outputs for fill in output.fills for p in fill.pieces)
            ops = {name: recipes[name].op for name in names if name != PADDING}
            needed = {ref: stored[ref] for op in ops.values() for ref in op.inputs}
            units.append(Unit(outputs, ops, needed, closing))
    return units


class _Gatherer:
    def __init__(self) -> None:
        self.clusters: dict[bool, dict[object, list[Output]]] = {False: {}, True: {}}
        self._made: dict[tuple[tuple[int, int, int], ...], Output] = {}
        self._numbers: dict[Array, int] = {}
        self._counted: set[tuple[str, Box]] = set()

    def add(self, path: str, segments: list[cuts.Segment]) -> None:
        checksummed = isinstance(segments[-1].spans[-1][0], Directory)
        pending: list[list[Fragment]] = []  # of each array since the last directory
        counting: dict[Array, bool] = {}
        for number, segment in enumerate(segments, 1):
            identity = tuple((id(block), start, stop) for block, start, stop in segment.spans)
            output = None if checksummed and number == len(segments) else self._made.get(identity)
            if output is None:
                output = self._made[identity] = self._output(segment, checksummed, pending, counting)
                closing = len(segments) > 1 and bool(output.crcs)
                self.clusters[closing].setdefault(segment.siblings, []).append(output)
            else:
                for fill in output.fills:
                    _note(pending, fill.fragment)
            output.places.append(Place(path, segment.offset, number if len(segments) > 1 else 0))

    def _output(
        self, segment: cuts.Segment, checksummed: bool, pending: list[list[Fragment]], counting: dict[Array, bool]
    ) -> Output:
        output, at = Output(segment.size, checksummed), 0
        for block, start, stop in segment.spans:
            if isinstance(block, Array):
                fragment = Fragment(self._numbers.setdefault(block, len(self._numbers)), start, stop)
                if start == 0:
                    counting[block] = self._first_copy(block)
                size, pieces = SIZE[block.dtype], block.pieces
                if stop - start < block.size:
                    pieces = [part for piece in pieces for part in piece.between(start // size, stop // size)]
                output.fills.append(Fill(at, block.dtype, fragment, pieces, counting.get(block, False)))
                _note(pending, fragment)
            elif isinstance(block, Directory):
                output.literals.append((at, block.data))
                output.crcs += [(at + where, run) for where, run in zip(block.crc_at, pending, strict=True)]
                pending.clear()
            else:
                output.literals.append((at, block[start:stop]))
            at += stop - start
        return output

    def _first_copy(self, array: Array) -> bool:
        key, known = array.pieces[0][:2], len(self._counted)
        self._counted.add(key)
        return len(self._counted) > known


def _note(pending: list[list[Fragment]], fragment: Fragment) -> None:
    if fragment.start == 0:
        pending.append([])
    pending[-1].append(fragment)


def _pack(clusters: list[list[Output]], budget: Budget) -> Iterator[list[Output]]:
    """Small clusters share a unit. One that does not fit in memory is split, and its source rows are read again."""
    unit: list[Output] = []
    size = 0
    for cluster in clusters:
        sizes = [output.size for output in cluster]
        if unit and size + sum(sizes) > budget.outputs:
            yield unit
            unit, size = [], 0
        room = max(budget.lane - budget.reads * 5 // 4 - max(*sizes, budget.reads), budget.outputs)
        for output in cluster:
            if unit and size + output.size > room:
                yield unit
                unit, size = [], 0
            unit.append(output)
            size += output.size
    if unit:
        yield unit
