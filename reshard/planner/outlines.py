"""Which bytes of which files each unit writes. This is all that the driver knows of a unit."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reshard.checkpoint.target import Directory, Extent, OutArray, OutFile
from reshard.pieces import Box, new
from reshard.planner import cuts
from reshard.planner.budget import Budget
from reshard.planner.crossings import Crossings, SourceRows

Span = tuple[Extent, int, int]


class Fragment(NamedTuple):
    """Bytes of an array, whose CRC goes towards that of the whole."""

    array: int
    start: int
    stop: int


class Place(NamedTuple):
    path: str
    offset: int
    part: int  # from 1; 0 when the output is the whole file


@dataclass(slots=True)
class UnitPart:
    """The outline of bytes that are made once, and written to each file that holds them."""

    size: int
    checksummed: bool
    places: list[Place]
    extents: Sequence[Extent]
    first: int = 0  # its first byte, in the first of them
    replicas: tuple[int, ...] = ()  # the extents whose elements are counted elsewhere
    pending: Sequence[list[Fragment]] = ()  # of each array whose CRC its directory lacks

    @property
    def spans(self) -> Iterator[Span]:
        start = self.first
        left = self.size
        for extent in self.extents:
            stop = min(len(extent), start + left)
            yield extent, start, stop
            left -= stop - start
            start = 0

    def arrays(self) -> list[tuple[OutArray, int, int]]:
        """Each array that it touches, with the bytes of it that it holds."""
        if not self.places[0].part:
            return [(extent, 0, extent.size) for extent in self.extents if type(extent) is OutArray]
        return [(extent, start, stop) for extent, start, stop in self.spans if type(extent) is OutArray]


class Outlines(NamedTuple):
    units: list[list[UnitPart]]  # in a fixed order, which does not depend on the number of workers
    first_closing: int  # from here on they write zip directories, and run after those that write the arrays
    numbers: dict[OutArray, int]  # of the arrays whose CRC is put together from several units'
    counted: list[OutArray]  # the first copy of each
    cramped: int  # bytes of transposed arrays that do not fit in a unit, so that their source is read again


def outline(files: list[OutFile], budget: Budget, crossings: Crossings) -> Outlines:
    """Cut the files into parts, and pack those into units."""
    fan_out = _fan_out(files)
    clusterer = _Clusterer()
    for file in files:
        clusterer.add_file(file, cuts.cut(file, budget, fan_out, crossings))
    clusters, cramped = _joined(clusterer.plain.values(), crossings, budget)
    units = list(_pack(clusters, budget))
    first_closing = len(units)
    for cluster in clusterer.closing.values():
        units += _pack([cluster], budget)  # apart, so that each can run as soon as its own files are ready
    return Outlines(units, first_closing, clusterer.numbers, list(clusterer.counted.values()), cramped)


def _fan_out(files: list[OutFile]) -> Counter[object]:
    """How many different sections each group has, in the files that may be cut."""
    distinct: set[tuple[object, int]] = set()
    for file in files:
        if not file.precut:
            distinct.update((section.group, id(section.extents)) for section in file.sections)
    return Counter(group for group, _ in distinct)


class _Clusterer:
    """Sorts the parts of files into clusters that draw on the same source rows. Equal parts become one."""

    def __init__(self) -> None:
        self.plain: dict[object, list[UnitPart]] = {}
        self.closing: dict[object, list[UnitPart]] = {}  # these need CRCs from other units
        self.numbers: dict[OutArray, int] = {}
        self.counted: dict[tuple[str, Box], OutArray] = {}
        self._by_contents: dict[object, UnitPart] = {}

    def add_file(self, file: OutFile, segments: list[cuts.Segment]) -> None:
        checksummed = isinstance(segments[-1].extents[-1], Directory)
        is_cut = len(segments) > 1
        shares_crcs = is_cut and not file.precut  # whether a part may need another's
        pending: list[list[Fragment]] = []  # of each array since the last directory
        counting: set[OutArray] = set()
        for number, (siblings, offset, size, extents, first) in enumerate(segments, 1):
            place = new(Place, (file.path, offset, number if is_cut else 0))
            ends_a_zip = checksummed and number == len(segments)  # which holds this file's own CRCs
            contents = None if ends_a_zip else (first, size, *map(id, extents))
            part = self._by_contents.get(contents)
            if part:
                part.places.append(place)
            else:
                part = UnitPart(size, checksummed, [place], extents, first, self._replicas(extents, first, counting))
                if shares_crcs and _has_crcs(extents):
                    part.pending = [list(fragments) for fragments in pending]
                    self.closing.setdefault(siblings, []).append(part)
                else:
                    self.plain.setdefault(siblings, []).append(part)
                if contents:
                    self._by_contents[contents] = part
            if checksummed and shares_crcs:
                self._add_fragments(part, pending)

    def _add_fragments(self, part: UnitPart, pending: list[list[Fragment]]) -> None:
        for extent, start, stop in part.spans:
            if isinstance(extent, Directory):
                pending.clear()
            elif isinstance(extent, OutArray):
                if start == 0:
                    pending.append([])
                number = self.numbers.setdefault(extent, len(self.numbers))
                pending[-1].append(Fragment(number, start, stop))

    def _replicas(self, extents: Sequence[Extent], first: int, counting: set[OutArray]) -> tuple[int, ...]:
        """The positions of the arrays that repeat an earlier one. `counting` keeps this file's that do not."""
        positions = []
        for position, extent in enumerate(extents):
            if type(extent) is not OutArray:
                continue
            starts_here = position or not first
            if starts_here:
                piece = extent.geometry[0]
                key = (extent.name_of(piece), piece.box)
                if key in self.counted:
                    counting.discard(extent)
                else:
                    self.counted[key] = extent
                    counting.add(extent)
            if extent not in counting:
                positions.append(position)
        return tuple(positions)


def _has_crcs(extents: Sequence[Extent]) -> bool:
    return any(isinstance(extent, Directory) and extent.crc_at for extent in extents)


def _joined(
    clusters: Iterable[list[UnitPart]], crossings: Crossings, budget: Budget
) -> tuple[list[list[UnitPart]], int]:
    """Join neighbours that cross the same rows of the source. Also gives the bytes of those that then do not fit."""
    chains: list[list[list[UnitPart]]] = []
    last_rows = None
    for cluster in clusters:
        extents = cluster[0].extents
        if last_rows and last_rows == _first_rows(extents, crossings):
            chains[-1].append(cluster)
        else:
            chains.append([cluster])
        last_rows = _first_rows(reversed(extents), crossings)
    joined = []
    cramped = 0
    for chain in chains:
        joined.append(list(itertools.chain(*chain)))
        if len(chain) > 1:
            sizes = [part.size for part in joined[-1]]
            if sum(sizes) > budget.unit_room(max(sizes)):
                cramped += sum(sizes)
    return joined, cramped


def _first_rows(extents: Iterable[Extent], crossings: Crossings) -> SourceRows | None:
    """The source's rows that the first of these arrays crosses."""
    for extent in extents:
        if type(extent) is OutArray:
            return crossings.rows(extent)
    return None


def _pack(clusters: Iterable[list[UnitPart]], budget: Budget) -> Iterator[list[UnitPart]]:
    """Small clusters share a unit. One that does not fit in memory is split, and its source rows are read again."""
    unit: list[UnitPart] = []
    size = 0
    usual = budget.outputs
    for cluster in clusters:
        sizes = [part.size for part in cluster]
        if unit and size + sum(sizes) > usual:
            yield unit
            unit = []
            size = 0
        room = budget.unit_room(max(sizes))
        for part in cluster:
            if unit and size + part.size > room:
                yield unit
                unit = []
                size = 0
            unit.append(part)
            size += part.size
    if unit:
        yield unit
