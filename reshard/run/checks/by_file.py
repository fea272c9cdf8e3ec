"""Digest a written checkpoint file by file, so that each can be read as soon as it is finished."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reshard.checkpoint import sound
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensors import Part, Replica, Stored
from reshard.digest import Tally
from reshard.errors import ReshardError
from reshard.planner import reads
from reshard.planner import scans as probes
from reshard.planner.budget import Budget
from reshard.planner.scans import PartKey
from reshard.run.checks.scan import Scanner, ScanTask, Survey, examined, tally_task
from reshard.run.executor import Backlog, Series
from reshard.run.mover.stream import added
from reshard.run.mover.worker import Worker

WRITTEN = "written"  # the name of the target's folder of weights, as it will be published
TASK_BATCHES = 4  # about how many one task reads of a large file


class Read(NamedTuple):
    sums: dict[PartKey, Tally]
    versions: set[tuple[str, str | None]]  # of each file, from before it was read
    bytes: int


@dataclass(frozen=True)
class FileTask:
    path: str
    scans: list[ScanTask]
    early: bool  # the job is still writing. A failure then only leaves the file for the end

    def run(self, worker: Worker) -> Read:
        try:
            version = worker.stores[WRITTEN].version(self.path) if self.early else None
            results = [scan.run(worker) for scan in self.scans]
        except ReshardError:
            if not self.early:
                raise
            return Read({}, {(self.path, None)}, 0)
        return Read(_joined(sums for sums, _ in results), {(self.path, version)}, sum(t.bytes for _, t in results))


class Scans(Series):
    """Task n reads the kth of `count` shares of a file."""

    def __init__(self, written: Checkpoint, budget: Budget, early: bool = False) -> None:
        self._early = early
        self._tensors = written.stored
        self._replicas = written.replicas
        self._budget = budget
        self._patterns = sound.patterns(written)
        self.shares: list[tuple[str, int, int]] = []
        self.numbers: dict[str, range] = {}  # of each file's tasks
        paths = [blob[0] for tensor in written.stored.values() for blob, _ in tensor.layout]
        self.sizes = {path: written.files[path].size for path in paths + [r.part.blob.path for r in written.replicas]}
        for path, size in self.sizes.items():
            count = max(-(-size // (TASK_BATCHES * budget.reads)), 1)
            self.numbers[path] = range(len(self.shares), len(self.shares) + count)
            self.shares += [(path, share, count) for share in range(count)]
        self._parts: dict[str, list[tuple[Part, int | None]]] = {}
        self._batches: tuple[str, list[reads.Batch]] = "", []

    def task(self, number: int) -> FileTask:
        path, share, count = self.shares[number]
        if self._batches[0] != path:
            self._parts = self._parts or _by_file(self._tensors, self._replicas)
            moves = [move for pair in self._parts[path] for move in probes.part(WRITTEN, *pair, self._budget)]
            self._batches = path, list(reads.batched(moves, self._budget.reads))
        return FileTask(
            path,
            [tally_task(batch, self._budget.band, self._patterns) for batch in self._batches[1][share::count]],
            self._early,
        )

    def total(self, results: Mapping[int, Read]) -> Read:
        sums, versions, sizes = zip(*results.values(), strict=True)
        return Read(_joined(sums), set().union(*versions), sum(sizes))

    def survey(self, results: list[Read]) -> Survey:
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
    found = defaultdict[str, list[tuple[Part, int | None]]](list)
    for part in itertools.chain.from_iterable(tensor.parts for tensor in tensors.values()):
        found[part.blob.path].append((part, None))
    for number, replica in enumerate(replicas):
        found[replica.part.blob.path].append((replica.part, number))
    return found
