"""Cut a target file into the parts that are written separately."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from reshard.checkpoint.target import Directory, Extent, OutArray, OutFile
from reshard.pieces import new
from reshard.planner.budget import MAX_PARTS, Budget

ALIGNMENT = 64  # a cut this far into an array never splits an element


class Segment(NamedTuple):
    """One part of a file. Segments with equal `siblings` draw on the same source rows."""

    siblings: tuple[object, int]
    offset: int
    size: int
    extents: list[Extent]  # each that it touches
    first: int  # its first byte, in the first of them


def cut(file: OutFile, budget: Budget, fan_out: Mapping[object, int]) -> list[Segment]:
    """`fan_out` is how many different sections each group has: a unit must hold a part of each."""
    if file.whole and len(file.sections) == 1 and all(sizes := list(map(len, extents := file.sections[0].extents))):
        return [new(Segment, ((file.sections[0].group, 0), 0, sum(sizes), extents, 0))]
    extents = [extent for section in file.sections for extent in section.extents]
    starts = [0, *itertools.accumulate(map(len, extents))]
    size = starts[-1]
    # Snapping to an array's edge can halve a part.
    least = max(budget.min_part + ALIGNMENT, 2 * size // (MAX_PARTS - 100))
    parts = {section.group: max(budget.outputs // (fan_out[section.group] or 1), least) for section in file.sections}
    part = min(parts.values())
    ends = list(itertools.accumulate(len(section.extents) for section in file.sections))
    runs = [(section.group, starts[end]) for section, end in zip(file.sections, ends, strict=True)]
    tail = len(extents[-1]) if isinstance(extents[-1], Directory) else 0
    if file.whole or size <= part or size - tail < budget.min_part:
        places = [((runs[max(len(runs) - 2, 0)][0], 0), 0, size)]
    elif budget.equal_parts:
        places = list(_equal(runs, size, part, tail))
    else:
        places = []
        for group, start, stop in _merged(runs[:-1] if tail else runs, budget.min_part):
            edges = _edges(extents, starts, start, stop, parts[group], budget.min_part)
            places += [((group, k), a, b) for k, (a, b) in enumerate(itertools.pairwise(edges))]
        if tail:
            places.append(((runs[-1][0], -1), size - tail, size))
    return [Segment(siblings, a, b - a, *_touched(extents, starts, a, b)) for siblings, a, b in places]


def _merged(runs: list[tuple[object, int]], least: int) -> list[tuple[object, int, int]]:
    """The sections, with any that are too small for a part joined to a neighbour."""
    merged = []
    start = 0
    for group, stop in runs:
        if stop - start >= least:
            merged.append((group, start, stop))
            start = stop
    if not merged:
        return [(runs[-1][0], 0, runs[-1][1])]
    return [*merged[:-1], (*merged[-1][:2], runs[-1][1])]


def _edges(extents: list[Extent], starts: list[int], start: int, stop: int, part: int, least: int) -> list[int]:
    edges = [start]
    while stop - start > part and (limit := min(start + part, stop - least)) >= start + least + ALIGNMENT:
        index = bisect.bisect_right(starts, limit) - 1
        if starts[index] >= start + max(least, (limit - start) // 2):
            start = starts[index]
        elif isinstance(extents[index], OutArray):
            start = limit - (limit - starts[index]) % ALIGNMENT
        else:
            start = limit
        edges.append(start)
    return [*edges, stop]


def _equal(
    runs: list[tuple[object, int]], size: int, part: int, tail: int
) -> Iterator[tuple[tuple[object, int], int, int]]:
    part += -part % ALIGNMENT
    while (size - tail) // part != (size - 1) // part and tail:  # the directory must lie in the last part alone
        part += 4096
    for k, start in enumerate(range(0, size, part)):
        stop = min(start + part, size)
        group = next(group for group, end in runs if end >= min(stop, size - tail))
        yield (group, k), start, stop


def _touched(extents: list[Extent], starts: list[int], start: int, stop: int) -> tuple[list[Extent], int]:
    first = bisect.bisect_right(starts, start) - 1
    last = bisect.bisect_left(starts, stop)
    return [extents[i] for i in range(first, last) if starts[i + 1] > starts[i]], start - starts[first]
