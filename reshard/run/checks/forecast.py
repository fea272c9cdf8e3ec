"""The files that a plan will write, as a store that can be opened before they exist."""

import bisect
import itertools
from collections import defaultdict
from typing import NamedTuple

from reshard.checkpoint.target import Directory, Extent, OutArray
from reshard.planner.plan import Plan
from reshard.run.checks.headers import PlannedHeader
from reshard.storage import FileInfo, Reader


class _FileExtents(NamedTuple):
    extents: list[Extent]
    starts: list[int]  # the offset of each, and then the file's size


class Forecast(Reader):
    """A plan's files with zeros for their arrays. It notes all that is read of them."""

    def __init__(self, plan: Plan, target: Reader) -> None:
        self.url = target.url
        self.side = target.side
        self.remote = False  # so readers fetch nothing ahead
        self._target = target
        self._small = plan.target.small_files
        self._sizes = plan.sizes
        self._files = {file.path: file for file in plan.target.files}
        self._latest = ("", _FileExtents([], [0]))
        self._headers = defaultdict[str, dict[int, PlannedHeader]](dict)  # by path, and then by offset
        self.small_files_read: dict[str, bytes | None] = {}  # None for one that was looked for in vain
        self.arrays_read = False  # if so, the finished target may open otherwise, whatever its headers

    @property
    def headers_read(self) -> dict[str, list[PlannedHeader]]:
        """By the path of each file of weights that was opened."""
        return {path: list(by_offset.values()) for path, by_offset in self._headers.items()}

    def files(self) -> dict[str, FileInfo]:
        sizes = self._sizes | {path: len(data) for path, data in self._small.items()}
        return {path: FileInfo(size, "") for path, size in sizes.items()}

    def get(self, path: str) -> bytes | None:
        if path in self._files:
            self.arrays_read = True
            return None
        if path not in self.small_files_read:
            self.small_files_read[path] = bytes(self._small[path]) if path in self._small else None
        return self.small_files_read[path]

    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        extents, starts = self._extents(path)
        made = bytearray(buffer.nbytes)
        for number in range(bisect.bisect_right(starts, offset) - 1, len(extents)):
            extent = extents[number]
            position = starts[number] - offset  # in the buffer, so below zero where the extent starts before it
            if position >= len(made):
                break
            if isinstance(extent, OutArray):
                self.arrays_read = True
                continue
            if path in self._files:
                self._headers[path][starts[number]] = PlannedHeader(starts[number], extent)
            data = extent.data if isinstance(extent, Directory) else extent
            inside = data[max(-position, 0) : len(made) - position]
            start = max(position, 0)
            made[start : start + len(inside)] = inside
        buffer.cast("B")[:] = made

    def _extents(self, path: str) -> _FileExtents:
        """Only one file's is kept, since a file's reads come in a row."""
        latest_path, laid_out = self._latest
        if path == latest_path:
            return laid_out
        extents: list[Extent] = []
        if path in self._files:
            for section in self._files[path].sections:
                extents += section.extents
        else:
            extents.append(self.get(path) or b"")
        laid_out = _FileExtents(extents, [0, *itertools.accumulate(map(len, extents))])
        self._latest = (path, laid_out)
        return laid_out

    def child(self, folder: str) -> Reader:
        return self._target.child(folder)  # a preview asks only for one above
