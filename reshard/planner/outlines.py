"""Which bytes of which files each unit writes. This is all that the driver knows of a unit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reshard.checkpoint.target import Directory, Extent, OutArray, OutFile
from reshard.pieces import Box, new
from reshard.planner import cuts
from reshard.planner.budget import Budget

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
    """Of bytes that are made once, and written to each file that holds them."""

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
            start, left = 0, left - (stop - start)

    def arrays(self) -> list[tuple[OutArray, int, int]]:
        if not self.places[0][2]:
            return [(extent, 0, extent.size) for extent in self.extents if type(extent) is OutArray]
        return [(extent, start, stop) for extent, start, stop in self.spans if type(extent) is OutArray]


class Outlines(NamedTuple):
    units: list[list[UnitPart]]  # in a fixed order, which does not depend on the number of workers
    first_closing: int  # from here on they write zip directories, and run after those that write the arrays
    numbers: dict[OutArray, int]  # of the arrays whose CRC is put together from several units'
    counted: list[OutArray]  # the first copy of each


def outline(files: list[OutFile], budget: Budget) -> Outlines:
    gatherer = _Gatherer()
    parted = [file for file in files if not file.whole]
    fan_out = Counter(group for group, _ in {(s.group, id(s.extents)) for file in parted for s in file.sections})
    for file in files:
        gatherer.add(file.path, cuts.cut(file, budget, fan_out))
    plain = list(_pack(list(gatherer.clusters[False].values()), budget))
    closing = [
        unit for cluster in gatherer.clusters[True].values() for unit in _pack([cluster], budget)
    ]  # each when it can
    return Outlines(plain + closing, len(plain), gatherer.numbers, list(gatherer.counted.values()))


class _Gatherer:
    def __init__(self) -> None:
        self.clusters: tuple[dict[object, list[UnitPart]], ...] = {}, {}
        self.numbers: dict[OutArray, int] = {}
        self.counted: dict[tuple[str, Box], OutArray] = {}
        self._made: dict[object, UnitPart] = {}

    def add(self, path: str, segments: list[cuts.Segment]) -> None:
        checksummed = isinstance(segments[-1].extents[-1], Directory)
        several = len(segments) > 1
        pending: list[list[Fragment]] = []  # of each array since the last directory
        counting: set[OutArray] = set()
        for number, (siblings, offset, size, extents, first) in enumerate(segments, 1):
            identity = None if checksummed and number == len(segments) else (first, size, *map(id, extents))
            place = new(Place, (path, offset, number * several))
            if part := self._made.get(identity):
                part.places.append(place)
            else:
                part = UnitPart(size, checksummed, [place], extents, first, self._replicas(extents, first, counting))
                closing = several and any(isinstance(extent, Directory) and extent.crc_at for extent in extents)
                part.pending = [[*run] for run in pending] if closing else ()
                self.clusters[closing].setdefault(siblings, []).append(part)
                if identity:
                    self._made[identity] = part
            for extent, start, stop in part.spans if checksummed and several else ():
                if isinstance(extent, Directory):
                    pending = []
                elif isinstance(extent, OutArray):
                    pending += [[]] * (start == 0)
                    pending[-1].append(Fragment(self.numbers.setdefault(extent, len(self.numbers)), start, stop))

    def _replicas(self, extents: Sequence[Extent], first: int, counting: set[OutArray]) -> tuple[int, ...]:
        found = []
        for position, extent in enumerate(extents):
            if type(extent) is OutArray:
                if position or not first:
                    name, box = extent.geometry[0][:2]
                    if (key := (name and extent.prefix + name, box)) in self.counted:
                        counting.discard(extent)
                    else:
                        self.counted[key] = extent
                        counting.add(extent)
                if extent not in counting:
                    found.append(position)
        return tuple(found)


def _pack(clusters: list[list[UnitPart]], budget: Budget) -> Iterator[list[UnitPart]]:
    """Small clusters share a unit. One that does not fit in memory is split, and its source rows are read again."""
    unit: list[UnitPart] = []
    size = 0
    usual = budget.outputs
    reads = budget.reads
    lane = budget.lane
    for cluster in clusters:
        sizes = [output.size for output in cluster]
        if unit and size + sum(sizes) > usual:
            yield unit
            unit = []
            size = 0
        room = max(lane - reads * 5 // 4 - max(*sizes, reads), usual)
        for output in cluster:
            if unit and size + output.size > room:
                yield unit
                unit = []
                size = 0
            unit.append(output)
            size += output.size
    if unit:
        yield unit
