"""Which bytes of which files each unit writes. This is all that the driver knows of a unit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reshard.checkpoint.target import Array, Block, Directory, OutFile
from reshard.pieces import Box, new
from reshard.planner import cuts
from reshard.planner.budget import Budget

Span = tuple[Block, int, int]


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
class Outline:
    """Of bytes that are made once, and written to each file that holds them."""

    size: int
    checksummed: bool
    places: list[Place]
    blocks: Sequence[Block]
    first: int = 0  # its first byte, in the first of them
    replicas: tuple[int, ...] = ()  # the blocks whose elements are counted elsewhere
    pending: Sequence[list[Fragment]] = ()  # of each array whose CRC its directory lacks

    @property
    def spans(self) -> Iterator[Span]:
        start = self.first
        left = self.size
        for block in self.blocks:
            stop = min(len(block), start + left)
            yield block, start, stop
            start, left = 0, left - (stop - start)

    def arrays(self) -> list[tuple[Array, int, int]]:
        if not self.places[0][2]:
            return [(block, 0, block.size) for block in self.blocks if type(block) is Array]
        return [(block, start, stop) for block, start, stop in self.spans if type(block) is Array]


class Outlines(NamedTuple):
    units: list[list[Outline]]  # in a fixed order, which does not depend on the number of workers
    first_closing: int  # from here on they write zip directories, and run after those that write the arrays
    numbers: dict[Array, int]  # of the arrays whose CRC is put together from several units'
    counted: list[Array]  # the first copy of each


def outline(files: list[OutFile], budget: Budget) -> Outlines:
    gatherer = _Gatherer()
    parted = [file for file in files if not file.whole]
    fan_out = Counter(group for group, _ in {(s.group, id(s.blocks)) for file in parted for s in file.sections})
    for file in files:
        gatherer.add(file.path, cuts.cut(file, budget, fan_out))
    plain = list(_pack(list(gatherer.clusters[False].values()), budget))
    closing = [
        unit for cluster in gatherer.clusters[True].values() for unit in _pack([cluster], budget)
    ]  # each when it can
    return Outlines(plain + closing, len(plain), gatherer.numbers, list(gatherer.counted.values()))


class _Gatherer:
    def __init__(self) -> None:
        self.clusters: tuple[dict[object, list[Outline]], ...] = {}, {}
        self.numbers: dict[Array, int] = {}
        self.counted: dict[tuple[str, Box], Array] = {}
        self._made: dict[object, Outline] = {}

    def add(self, path: str, segments: list[cuts.Segment]) -> None:
        checksummed = isinstance(segments[-1].blocks[-1], Directory)
        several = len(segments) > 1
        pending: list[list[Fragment]] = []  # of each array since the last directory
        counting: set[Array] = set()
        for number, (siblings, offset, size, blocks, first) in enumerate(segments, 1):
            identity = None if checksummed and number == len(segments) else (first, size, *map(id, blocks))
            place = new(Place, (path, offset, number * several))
            if part := self._made.get(identity):
                part.places.append(place)
            else:
                part = Outline(size, checksummed, [place], blocks, first, self._replicas(blocks, first, counting))
                closing = several and any(isinstance(block, Directory) and block.crc_at for block in blocks)
                part.pending = [[*run] for run in pending] if closing else ()
                self.clusters[closing].setdefault(siblings, []).append(part)
                if identity:
                    self._made[identity] = part
            for block, start, stop in part.spans if checksummed and several else ():
                if isinstance(block, Directory):
                    pending = []
                elif isinstance(block, Array):
                    pending += [[]] * (start == 0)
                    pending[-1].append(Fragment(self.numbers.setdefault(block, len(self.numbers)), start, stop))

    def _replicas(self, blocks: Sequence[Block], first: int, counting: set[Array]) -> tuple[int, ...]:
        found = []
        for position, block in enumerate(blocks):
            if type(block) is Array:
                if position or not first:
                    name, box = block.geometry[0][:2]
                    if (key := (name and block.prefix + name, box)) in self.counted:
                        counting.discard(block)
                    else:
                        self.counted[key] = block
                        counting.add(block)
                if block not in counting:
                    found.append(position)
        return tuple(found)


def _pack(clusters: list[list[Outline]], budget: Budget) -> Iterator[list[Outline]]:
    """Small clusters share a unit. One that does not fit in memory is split, and its source rows are read again."""
    unit: list[Outline] = []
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
