"""Digest a written checkpoint file by file, so that each can be read as soon as it is finished."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reshard.checkpoint import sound
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensors import Part, Replica, Stored
from reshard.digest import Tally
from reshard.errors import ReshardError
from reshard.planner import reads, scans
from reshard.planner.budget import Budget
from reshard.planner.scans import PartKey
from reshard.run.checks.scan import Scanner, ScanTask, Survey, examined, tally_task
from reshard.run.executor import Backlog, Series
from reshard.run.mover.stream import added
from reshard.run.mover.worker import Worker

WRITTEN = "written"  # the name of the target's folder of weights, as it will be published
TASK_BATCHES = 4  # about how many one task reads of a large file


class FileRead(NamedTuple):
    sums: dict[PartKey, Tally]
    versions: set[tuple[str, str | None]]  # of each file, from before it was read
    bytes: int


@dataclass(frozen=True)
class FileTask:
    path: str
    scans: list[ScanTask]
    early: bool  # the job is still writing. A failure then only leaves the file for the end

    def run(self, worker: Worker) -> FileRead:
        try:
            version = None
            if self.early:
                version = worker.stores[WRITTEN].version(self.path)
            results = [scan.run(worker) for scan in self.scans]
        except ReshardError:
            if not self.early:
                raise
            return FileRead({}, {(self.path, None)}, 0)
        size = sum(traffic.bytes for _, traffic in results)
        return FileRead(_joined(sums for sums, _ in results), {(self.path, version)}, size)


class _FileShare(NamedTuple):
    """Every `step`th batch of a file, from the `first`."""

    path: str
    first: int
    step: int


class Scans(Series):
    """The tasks that read a checkpoint: each reads a share of one file."""

    def __init__(self, written: Checkpoint, budget: Budget, early: bool = False) -> None:
        self._early = early
        self._tensors = written.stored
        self._replicas = written.replicas
        self._budget = budget
        self._patterns = sound.patterns(written)
        self.shares: list[_FileShare] = []
        self.numbers: dict[str, range] = {}  # of each file's tasks
        paths = [blob.path for tensor in self._tensors.values() for blob, _ in tensor.layout]
        paths += [replica.part.blob.path for replica in self._replicas]
        self.sizes = {path: written.files[path].size for path in paths}
        for path, size in self.sizes.items():
            count = max(math.ceil(size / (TASK_BATCHES * budget.reads)), 1)
            self.numbers[path] = range(len(self.shares), len(self.shares) + count)
            self.shares += [_FileShare(path, first, count) for first in range(count)]
        self._parts: dict[str, list[tuple[Part, int | None]]] = {}
        self._latest_path = ""
        self._latest_batches: list[reads.Batch] = []

    def task(self, number: int) -> FileTask:
        share = self.shares[number]
        batches = self._batches_of(share.path)[share.first :: share.step]
        tallies = [tally_task(batch, self._budget.band, self._patterns) for batch in batches]
        return FileTask(share.path, tallies, self._early)

    def _batches_of(self, path: str) -> list[reads.Batch]:
        """Only one file's are kept, since a file's tasks are asked for in a row."""
        if path != self._latest_path:
            self._parts = self._parts or _by_file(self._tensors, self._replicas)
            moves: list[reads.Move] = []
            for part, replica in self._parts[path]:
                moves += scans.part(WRITTEN, part, replica, self._budget)
            self._latest_batches = list(reads.batched(moves, self._budget.reads))
            self._latest_path = path
        return self._latest_batches

    def total(self, results: Mapping[int, FileRead]) -> FileRead:
        sums, versions, sizes = zip(*results.values(), strict=True)
        return FileRead(_joined(sums), set().union(*versions), sum(sizes))

    def survey(self, results: list[FileRead]) -> Survey:
        return examined(_joined(read.sums for read in results), self._tensors, self._replicas)

    def run(self, scanner: Scanner) -> Survey:
        """Read it all now."""
        backlog = Backlog()
        results = []
        backlog.add(self, range(len(self.shares)))
        scanner.progress.start("Reading back", sum(self.sizes.values()))
        for _, _, read in scanner.executor.work(backlog):
            results.append(read)
            scanner.traffic.add(read.bytes)
            scanner.progress.advance(read.bytes)
        scanner.progress.finish()
        return self.survey(results)


def _joined(shares: Iterable[Mapping[PartKey, Tally]]) -> dict[PartKey, Tally]:
    return added(item for share in shares for item in share.items())


def _by_file(tensors: Mapping[str, Stored], replicas: list[Replica]) -> dict[str, list[tuple[Part, int | None]]]:
    """The parts in each file, each with its number if it is a replica."""
    parts = defaultdict[str, list[tuple[Part, int | None]]](list)
    for tensor in tensors.values():
        for part in tensor.parts:
            parts[part.blob.path].append((part, None))
    for number, replica in enumerate(replicas):
        parts[replica.part.blob.path].append((replica.part, number))
    return parts
