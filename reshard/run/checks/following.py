"""Read each file back as soon as it is finished, while others are still being written.

That needs the target's index before the target exists, so the plan's files are opened in its place. The sums count only
if the finished target then gives the same index, and no file has changed since it was read.
"""

import bisect
import itertools
from collections.abc import Callable, Mapping

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.target import Directory, Extent, OutArray
from reshard.containers.blob import Blob
from reshard.errors import ReshardError
from reshard.planner.plan import Plan
from reshard.run.checks.by_file import FileRead, Scans
from reshard.run.checks.preview import Preview
from reshard.run.checks.scan import Scanner, Survey
from reshard.run.executor import Backlog
from reshard.run.mover.stream import Traffic
from reshard.storage import FileInfo, Reader


class Forecast(Reader):
    """The files that a plan will write, with zeros for their arrays."""

    def __init__(self, plan: Plan, target: Reader) -> None:
        self.url = target.url
        self.side = target.side
        self.remote = False
        self._target = target
        self._small = plan.target.small_files
        self._sizes = plan.sizes
        self._files = {file.path: file for file in plan.target.files}
        self.opened: set[str] = set()

    def files(self) -> dict[str, FileInfo]:
        sizes = self._sizes | {path: len(data) for path, data in self._small.items()}
        return {path: FileInfo(size, "") for path, size in sizes.items()}

    def get(self, path: str) -> bytes | None:
        self.opened.add(path)
        return bytes(self._small[path]) if path in self._small else None

    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        self.opened.add(path)
        extents = self._extents(path)
        starts = [0, *itertools.accumulate(map(len, extents))]
        made = bytearray(buffer.nbytes)
        for number in range(bisect.bisect_right(starts, offset) - 1, len(extents)):
            extent = extents[number]
            position = starts[number] - offset  # in the buffer, so below zero where the extent starts before it
            if position >= len(made):
                break
            if isinstance(extent, OutArray):
                continue
            data = extent.data if isinstance(extent, Directory) else extent
            inside = data[max(-position, 0) : len(made) - position]
            start = max(position, 0)
            made[start : start + len(inside)] = inside
        buffer.cast("B")[:] = made

    def _extents(self, path: str) -> list[Extent]:
        if path in self._small:
            return [bytes(self._small[path])]
        return [extent for section in self._files[path].sections for extent in section.extents]

    def child(self, folder: str) -> Reader:
        return self._target.child(folder)  # a preview asks only for one above


class Follower:
    """Hands out the reads of each file that is finished, and keeps their sums."""

    def __init__(self, plan: Plan, target: Reader, scanner: Scanner, opener: Callable[[Reader], Checkpoint]) -> None:
        self._plan = plan
        self._progress = scanner.progress
        self._open = opener
        self._folder = f"{plan.target.folder}/" if plan.target.folder else ""
        self._forecast = Forecast(plan, target)
        self._numbers: dict[str, range] = {}  # of each file's tasks
        self._reads: list[FileRead] = []
        self._due = 0  # bytes, of the files that are finished and not yet read
        self._last = False
        try:
            self._expected = opener(Preview(self._forecast, plan.target.entry_files))
        except ReshardError:  # the read-back will meet it again, if it is real
            return
        self._scans = Scans(self._expected, plan.budget, early=True)
        self._numbers = {self._folder + path: numbers for path, numbers in self._scans.numbers.items()}
        self._left = len(self._scans.shares)

    def follow(self, paths: list[str], backlog: Backlog, last: bool) -> None:
        """Queue the reads of these finished files. `last` is whether all are then written."""
        paths = [path for path in paths if path in self._numbers]
        if paths:
            numbers = itertools.chain.from_iterable(self._numbers[path] for path in paths)
            backlog.add(self._scans, numbers, first=True)
            self._due += sum(self._plan.sizes[path] for path in paths)
        if last and self._numbers:
            self._last = True
            self._progress.start("Reading back", max(self._due, 1))

    def take(self, numbers: list[int], read: FileRead) -> None:
        self._reads.append(read)
        self._left -= len(numbers)
        self._due -= read.bytes
        if self._last:
            self._progress.advance(read.bytes)
        if not self._left:
            self._progress.finish()

    def outcome(self, target: Reader, traffic: Traffic) -> tuple[Checkpoint, Survey | None]:
        """The finished target, and its survey if what was read still holds."""
        if not self._numbers or self._left:
            return self._open(target), None
        files = target.files()
        if not self._is_unchanged(files):
            return self._open(target), None
        written = self._expected
        if not self._is_as_forecast(target, files):
            written = self._open(target)
            if _index(written) != _index(self._expected):
                return written, None
        traffic.add(sum(read.bytes for read in self._reads))
        return written, self._scans.survey(self._reads)

    def _is_unchanged(self, files: Mapping[str, FileInfo]) -> bool:
        """Whether each file still has the version that was read."""
        for read in self._reads:
            for path, version in read.versions:
                info = files.get(self._folder + path)
                if info is None or info.version != version:
                    return False
        return True

    def _is_as_forecast(self, target: Reader, files: Mapping[str, FileInfo]) -> bool:
        """Whether opening the target is sure to give what opening the forecast gave."""
        opened = self._forecast.opened
        planned = self._forecast.files().keys() | self._plan.target.entry_files.keys()
        return (
            files.keys() == planned
            and opened.isdisjoint(self._plan.sizes)
            and all(files[path].size == size for path, size in self._plan.sizes.items())
            and all(target.get(path) == self._forecast.get(path) for path in sorted(opened))
        )


def _index(checkpoint: Checkpoint) -> object:
    """Where each element is, whatever the files' versions."""
    tensors = {}
    for name, tensor in checkpoint.stored.items():
        tensors[name] = [(_unversioned(blob), place) for blob, place in tensor.layout]
    replicas = [(_unversioned(replica.part.blob), replica.part.piece) for replica in checkpoint.replicas]
    return tensors, replicas


def _unversioned(blob: Blob) -> object:
    return blob[:-1]  # the version comes last, and a slice is several times as quick as `_replace`
