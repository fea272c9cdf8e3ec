"""Read each file back as soon as it is finished, while others are still being written.

That needs the target's index before the target exists, so the plan's files are opened in its place. The sums count only
if no file has changed since it was read, and the finished target gives the same index. It is sure to if it has every
byte that the opening read, which the workers compare as they pass. Otherwise it is opened too.
"""

import itertools
from collections.abc import Callable, Mapping

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.containers.blob import Blob
from reshard.errors import ReshardError
from reshard.planner.plan import Plan
from reshard.run.checks.by_file import FileRead, Scans
from reshard.run.checks.forecast import Forecast
from reshard.run.checks.preview import Preview
from reshard.run.checks.scan import Scanner, Survey
from reshard.run.executor import Backlog
from reshard.run.mover.stream import Traffic
from reshard.storage import FileInfo, Reader
from reshard.storage.parallel import Errand, for_each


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
        self._headers = self._forecast.headers_read
        in_folder = {path.removeprefix(self._folder): headers for path, headers in self._headers.items()}
        self._scans = Scans(self._expected, plan.budget, early=True, headers=in_folder)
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
        fetching = Errand(target, lambda: for_each(target, target.get, self._forecast.small_files_read)).start()
        files = target.files()
        small_files = fetching.result()
        if not self._is_unchanged(files):
            return self._open(target), None
        written = self._expected
        if not self._is_as_forecast(files, small_files):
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

    def _is_as_forecast(self, files: Mapping[str, FileInfo], small_files: list[bytes | None]) -> bool:
        """Whether opening the target is sure to give what opening the forecast gave."""
        forecast = self._forecast
        planned = forecast.files().keys() | self._plan.target.entry_files.keys()
        return (
            files.keys() == planned
            and all(files[path].size == size for path, size in self._plan.sizes.items())
            and not forecast.arrays_read
            and self._headers.keys() <= self._numbers.keys()  # so the workers were given every one
            and all(read.as_planned for read in self._reads)
            and small_files == list(forecast.small_files_read.values())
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
