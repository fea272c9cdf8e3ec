"""Cut a target file into the parts that are written separately."""

import bisect
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from reshard.checkpoint.target import Directory, Extent, OutArray, OutFile
from reshard.pieces import new
from reshard.planner.budget import MAX_PARTS, Budget
from reshard.planner.crossings import Crossings

ALIGNMENT = 64  # a cut this far into an array never splits an element
_DIRECTORY = -1  # the number of the part that holds a zip's directory alone


class Segment(NamedTuple):
    """One part of a file. Segments with equal `siblings` draw on the same source rows."""

    siblings: tuple[object, int]  # its section's group, and its number there
    offset: int
    size: int
    extents: list[Extent]  # each that it touches
    first: int  # its first byte, in the first of them


class _GroupRange(NamedTuple):
    """Bytes of a file that belong to a group of sections."""

    group: object
    start: int
    stop: int
    number: int = 0  # among the parts that the group is cut into


def cut(file: OutFile, budget: Budget, fan_out: Mapping[object, int], crossings: Crossings) -> list[Segment]:
    """`fan_out` is how many different sections each group has: a unit must hold a part of each."""
    if file.precut:
        return _section_segments(file)
    extents = [extent for section in file.sections for extent in section.extents]
    starts = [0, *itertools.accumulate(map(len, extents))]
    parts = _parts(file, extents, starts, budget, fan_out, crossings)
    return [_segment(part, extents, starts) for part in parts]


def _section_segments(file: OutFile) -> list[Segment]:
    """A part for each section."""
    segments = []
    offset = 0
    for group, extents in file.sections:
        sizes = list(map(len, extents))
        touched = extents if all(sizes) else list(filter(len, extents))
        segments.append(new(Segment, ((group, 0), offset, sum(sizes), touched, 0)))
        offset += sum(sizes)
    return segments


def _parts(
    file: OutFile,
    extents: list[Extent],
    starts: list[int],
    budget: Budget,
    fan_out: Mapping[object, int],
    crossings: Crossings,
) -> list[_GroupRange]:
    """`starts` has each extent's offset, and then the file's size."""
    size = starts[-1]
    sections = _section_ranges(file, starts)
    # Snapping to an array's edge can halve a part.
    least = max(budget.min_part + ALIGNMENT, 2 * size // (MAX_PARTS - 100))
    part_sizes = {section.group: max(budget.outputs // (fan_out[section.group] or 1), least) for section in sections}
    smallest = min(part_sizes.values())
    directory_size = len(extents[-1]) if isinstance(extents[-1], Directory) else 0
    if size <= smallest or size - directory_size < budget.min_part:
        last_but_one = sections[max(len(sections) - 2, 0)]  # the last may be only a directory
        return [_GroupRange(last_but_one.group, 0, size)]
    if budget.equal_parts:
        return _equal_parts(sections, smallest, directory_size)
    parts = []
    with_arrays = sections[:-1] if directory_size else sections
    for section in _merged(with_arrays, budget.min_part):
        part_size = part_sizes[section.group]
        edges = [section.start]
        for run in _merged(_runs(extents, starts, section, part_size, crossings), budget.min_part):
            edges += _edges(extents, starts, run, part_size, budget.min_part)[1:]
        for number, (start, stop) in enumerate(itertools.pairwise(edges)):
            parts.append(_GroupRange(section.group, start, stop, number))
    if directory_size:
        parts.append(_GroupRange(sections[-1].group, size - directory_size, size, _DIRECTORY))
    return parts


def _section_ranges(file: OutFile, starts: list[int]) -> list[_GroupRange]:
    ranges = []
    first = 0
    for section in file.sections:
        last = first + len(section.extents)
        ranges.append(_GroupRange(section.group, starts[first], starts[last]))
        first = last
    return ranges


def _runs(
    extents: list[Extent], starts: list[int], section: _GroupRange, part_size: int, crossings: Crossings
) -> list[_GroupRange]:
    """The section, split around each large array that crosses the source's rows: its parts must share a unit."""
    edges = {section.start, section.stop}
    for index in range(bisect.bisect_left(starts, section.start), bisect.bisect_left(starts, section.stop)):
        extent = extents[index]
        if type(extent) is OutArray and extent.size > part_size // 2 and crossings.crosses(extent):
            edges.update(starts[index : index + 2])
    return [_GroupRange(section.group, start, stop) for start, stop in itertools.pairwise(sorted(edges))]


def _merged(sections: list[_GroupRange], least: int) -> list[_GroupRange]:
    """The sections, with any that are too small for a part joined to a neighbour."""
    merged = []
    start = sections[0].start
    for section in sections:
        if section.stop - start >= least:
            merged.append(_GroupRange(section.group, start, section.stop))
            start = section.stop
    last = sections[-1]
    if not merged:
        return [_GroupRange(last.group, start, last.stop)]
    merged[-1] = merged[-1]._replace(stop=last.stop)
    return merged


def _edges(extents: list[Extent], starts: list[int], section: _GroupRange, part_size: int, least: int) -> list[int]:
    """Where to cut a section: between extents where that leaves half a part or more, and otherwise inside one."""
    edge = section.start
    edges = [edge]
    while section.stop - edge > part_size:
        limit = min(edge + part_size, section.stop - least)
        if limit < edge + least + ALIGNMENT:
            break
        index = bisect.bisect_right(starts, limit) - 1
        if starts[index] >= edge + max(least, (limit - edge) // 2):
            edge = starts[index]
        elif isinstance(extents[index], OutArray):
            edge = limit - (limit - starts[index]) % ALIGNMENT
        else:
            edge = limit
        edges.append(edge)
    return [*edges, section.stop]


def _equal_parts(sections: list[_GroupRange], part_size: int, directory_size: int) -> list[_GroupRange]:
    """The parts for a store that wants all but the last to be of one size."""
    size = sections[-1].stop
    arrays_end = size - directory_size
    part_size += -part_size % ALIGNMENT
    while directory_size and arrays_end // part_size != (size - 1) // part_size:
        part_size += 4096  # the directory must lie in the last part alone
    parts = []
    for number, start in enumerate(range(0, size, part_size)):
        stop = min(start + part_size, size)
        group = next(section.group for section in sections if section.stop >= min(stop, arrays_end))
        parts.append(_GroupRange(group, start, stop, number))
    return parts


def _segment(part: _GroupRange, extents: list[Extent], starts: list[int]) -> Segment:
    first = bisect.bisect_right(starts, part.start) - 1
    last = bisect.bisect_left(starts, part.stop)
    touched = [extents[index] for index in range(first, last) if starts[index + 1] > starts[index]]
    return Segment((part.group, part.number), part.start, part.stop - part.start, touched, part.start - starts[first])
