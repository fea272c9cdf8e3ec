"""Digest a written checkpoint file by file, so that each can be read as soon as it is finished."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reshard.checkpoint import sound
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensors import Part, Replica, Stored
from reshard.digest import Tally
from reshard.dtypes import SIZE
from reshard.errors import ReshardError
from reshard.gc import gc_paused
from reshard.planner import reads, scans
from reshard.planner.budget import Budget
from reshard.planner.scans import PartKey
from reshard.run.checks.headers import PlannedHeader
from reshard.run.checks.scan import Scanner, Survey, TallyOf, examined
from reshard.run.executor import Backlog, Series
from reshard.run.mover.buffers import Buffer
from reshard.run.mover.stream import Traffic, added, stream
from reshard.run.mover.worker import Worker

WRITTEN = "written"  # the name of the target's folder of weights, as it will be published
TASK_BATCHES = 4  # about how many one task reads of a large file


class FileRead(NamedTuple):
    sums: dict[PartKey, Tally]
    versions: set[tuple[str, str | None]]  # of each file, from before it was read
    bytes: int  # of arrays, so that it is the same whether or not headers were compared
    as_planned: bool = True  # whether the headers among them are


@dataclass(frozen=True)
class FileTask:
    path: str
    batches: list[reads.Batch]  # each move's purpose is a PartKey or a PlannedHeader
    band: int
    tally: TallyOf
    early: bool  # the job is still writing. A failure then only leaves the file for the end

    def run(self, worker: Worker) -> FileRead:
        try:
            version = worker.stores[WRITTEN].version(self.path) if self.early else None
            with worker.for_reads.borrowed() as room:
                return self._read(worker, room, version)
        except ReshardError:
            if not self.early:
                raise
            return FileRead({}, {(self.path, None)}, 0)

    def _read(self, worker: Worker, room: Buffer, version: str | None) -> FileRead:
        size = 0
        tallies = []
        as_planned = True
        for batch in self.batches:
            for want, box, fetch in stream(batch, worker, room, self.band, Traffic()):
                if type(want.purpose) is PlannedHeader:
                    as_planned &= want.purpose.matches(box, want.op.apply(box, fetch))
                else:
                    tallies.append((want.purpose, self.tally(want, box, fetch)))
                    size += box.size * SIZE[want.op.dtype]
        return FileRead(added(tallies), {(self.path, version)}, size, as_planned)


class _FileShare(NamedTuple):
    """Every `step`th batch of a file, from the `first`."""

    path: str
    first: int
    step: int


class Scans(Series):
    """The tasks that read a checkpoint: each reads a share of one file."""

    def __init__(
        self, written: Checkpoint, budget: Budget, early: bool = False, headers: Mapping[str, list[PlannedHeader]] = {}
    ) -> None:
        """`headers` are compared on the way. They go by the paths of their files."""
        self._headers = headers
        self._early = early
        self._tensors = written.stored
        self._replicas = written.replicas
        self._budget = budget
        self._patterns = sound.patterns(written)
        self.shares: list[_FileShare] = []
        self.numbers: dict[str, range] = {}  # of each file's tasks
        paths = [blob.path for tensor in self._tensors.values() for blob, _ in tensor.parts]
        paths += [replica.part.blob.path for replica in self._replicas]
        self.sizes = {path: written.files[path].size for path in dict.fromkeys(paths)}
        for path, size in self.sizes.items():
            count = max(math.ceil(size / (TASK_BATCHES * budget.reads)), 1)
            self.numbers[path] = range(len(self.shares), len(self.shares) + count)
            self.shares += [_FileShare(path, first, count) for first in range(count)]
        self._latest: tuple[str, list[reads.Batch]] = ("", [])

    def task(self, number: int) -> FileTask:
        share = self.shares[number]
        batches = self._batches_of(share.path)[share.first :: share.step]
        return FileTask(share.path, batches, self._budget.band, TallyOf.within(batches, self._patterns), self._early)

    @functools.cached_property
    def _parts(self) -> dict[str, list[tuple[Part, int | None]]]:
        return _by_file(self._tensors, self._replicas)

    def _batches_of(self, path: str) -> list[reads.Batch]:
        """Only one file's are kept, since a file's tasks are asked for in a row."""
        latest_path, batches = self._latest
        if path == latest_path:
            return batches
        limit = self._budget.reads
        moves: list[reads.Move] = []
        for part, replica in self._parts[path]:
            moves += scans.part(WRITTEN, part, replica, limit)
        for header in self._headers.get(path, ()):
            moves += header.moves(WRITTEN, path, limit)
        batches = list(reads.batched(moves, limit))
        self._latest = (path, batches)
        return batches

    def total(self, results: Mapping[int, FileRead]) -> FileRead:
        sums, versions, sizes, as_planned = zip(*results.values(), strict=True)
        return FileRead(_joined(sums), set().union(*versions), sum(sizes), all(as_planned))

    @gc_paused()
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
    sums: dict[PartKey, Tally] = {}
    for share in shares:
        if sums.keys().isdisjoint(share):  # as it is unless a part is large
            sums.update(share)
        else:
            added(share.items(), sums)
    return sums


def _by_file(tensors: Mapping[str, Stored], replicas: list[Replica]) -> dict[str, list[tuple[Part, int | None]]]:
    """The parts in each file, each with its number if it is a replica."""
    parts = defaultdict[str, list[tuple[Part, int | None]]](list)
    for tensor in tensors.values():
        for part in tensor.parts:
            parts[part.blob.path].append((part, None))
    for number, replica in enumerate(replicas):
        parts[replica.part.blob.path].append((replica.part, number))
    return parts
