"""Read each file back as soon as it is finished, while others are still being written.

That needs the target's index before the target exists, so the plan's files are opened in its place. The sums count only
if the finished target then gives the same index, and no file has changed since it was read.
"""

import bisect
import itertools
from collections.abc import Callable

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.target import Directory, OutArray
from reshard.errors import ReshardError
from reshard.planner.plan import Plan
from reshard.run.checks.by_file import Read, Scans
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
        extents = (
            [self.get(path)] if path in self._small else [b for s in self._files[path].sections for b in s.extents]
        )
        starts = [0, *itertools.accumulate(len(extent or b"") for extent in extents)]
        made = bytearray(buffer.nbytes)
        for number in range(bisect.bisect_right(starts, offset) - 1, len(extents)):
            if (at := starts[number] - offset) >= len(made):
                break
            if not isinstance(extent := extents[number], OutArray):
                data = (extent.data if isinstance(extent, Directory) else extent or b"")[max(-at, 0) : len(made) - at]
                made[max(at, 0) : max(at, 0) + len(data)] = data
        buffer.cast("B")[:] = made

    def child(self, folder: str) -> Reader:
        return self._target.child(folder)  # a preview asks only for one above


class Follower:
    def __init__(self, plan: Plan, target: Reader, scanner: Scanner, opener: Callable[[Reader], Checkpoint]) -> None:
        self._plan = plan
        self._progress = scanner.progress
        self._open = opener
        self._folder = plan.target.folder and f"{plan.target.folder}/"
        self._forecast = Forecast(plan, target)
        self._numbers: dict[str, range] = {}  # of each file's tasks
        self._reads: list[Read] = []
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
        if paths := [path for path in paths if path in self._numbers]:
            backlog.add(self._scans, itertools.chain(*map(self._numbers.__getitem__, paths)), first=True)
            self._due += sum(map(self._plan.sizes.__getitem__, paths))
        if last and self._numbers:
            self._last = True
            self._progress.start("Reading back", max(self._due, 1))

    def take(self, numbers: list[int], read: Read) -> None:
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
        expected = self._expected
        opened = self._forecast.opened
        planned = self._forecast.files().keys() | self._plan.target.entry_files.keys()
        as_forecast = (
            files.keys() == planned
            and opened.isdisjoint(self._plan.sizes)
            and all(files[path].size == size for path, size in self._plan.sizes.items())
            and all(target.get(path) == self._forecast.get(path) for path in sorted(opened))
        )
        written = expected if as_forecast else self._open(target)
        versions = set().union(*(read.versions for read in self._reads))
        unchanged = all((now := files.get(self._folder + path)) and now.version == then for path, then in versions)
        if not unchanged or (written is not expected and _index(written) != _index(expected)):
            return self._open(target) if written is expected else written, None
        traffic.add(sum(read.bytes for read in self._reads))
        return written, self._scans.survey(self._reads)


def _index(checkpoint: Checkpoint) -> object:
    """Where each element is, whatever the files' versions."""
    tensors = {
        name: [(blob[:-1], place) for blob, place in tensor.layout] for name, tensor in checkpoint.stored.items()
    }
    return tensors, [(part.blob[:-1], part.piece) for part, *_ in checkpoint.replicas]
