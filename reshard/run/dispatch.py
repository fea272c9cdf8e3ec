"""Write whatever of a plan's weights the ledger does not have yet."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reshard.checkpoint.checkpoint import TARGET
from reshard.gc import gc_paused
from reshard.planner.budget import Budget
from reshard.planner.outlines import Fragment, Place, UnitPart
from reshard.planner.plan import Plan
from reshard.planner.units import Units
from reshard.progress import Progress
from reshard.run.checks.following import Follower
from reshard.run.commit.receipts import Ledger
from reshard.run.executor import Backlog, Executor, Listed, Series
from reshard.run.mover.move import MoveTask, Receipt
from reshard.run.mover.worker import Worker
from reshard.storage import FileInfo, Writer
from reshard.storage.base import UploadGoneError
from reshard.storage.parallel import overlapped


class Moved(NamedTuple):
    read_bytes: int
    kept_bytes: int
    requests: int
    kernels: frozenset[str]


@dataclass(frozen=True)
class FinishTask:
    path: str
    upload: str
    tags: list[str]

    def run(self, worker: Worker) -> None:
        worker.writer(TARGET).finish(self.path, self.upload, self.tags)


@dataclass(frozen=True, eq=False)
class Moves(Series):
    units: Units
    budget: Budget
    uploads: Mapping[str, str]
    written: Mapping[int, set[Place]]  # places that need no writing: a sibling file may be finished
    digests: bool

    def task(self, number: int, crcs: Mapping[Fragment, int] | None = None) -> MoveTask:
        unit = self.units[number]
        if skipped := self.written.get(number):
            outputs = [dataclasses.replace(o, places=[p for p in o.places if p not in skipped]) for o in unit.outputs]
            unit = unit._replace(outputs=outputs)
        uploads = {p.path: self.uploads[p.path] for output in unit.outputs for p in output.places if p.part}
        known = {} if crcs is None else {f: crcs[f] for output in unit.outputs for f in output.foreign_fragments}
        return MoveTask(unit, self.budget, uploads, known, self.digests)

    def total(self, results: Mapping[int, Receipt]) -> Receipt:
        return Receipt.total(results.values())


class Transfer:
    """A file's closing unit follows its other units, then its parts are joined, and then it is read back."""

    def __init__(
        self, plan: Plan, target: Writer, ledger: Ledger, present: Mapping[str, FileInfo], kept: Collection[str]
    ) -> None:
        self._plan = plan
        self._target = target
        self._ledger = ledger
        self._present = present
        self._kept = frozenset(kept)
        self._sizes = {path: size for path, size in plan.multipart().items() if path not in self._kept}
        self._backlog = Backlog()
        self._closings: dict[int, MoveTask] = {}
        self._finishes: dict[int, FinishTask] = {}
        self._closing, self._finishing = Listed(self._closings), Listed(self._finishes)
        self._closers: dict[str, int] = {}  # by path, the closing units that are not handed out yet
        self._awaited = Counter[str]()  # by path, the units that have yet to write to it, or to work out its CRCs
        self._moves: dict[int, Moves] = {}

    def run(self, executor: Executor, progress: Progress, follower: Follower | None) -> Moved:
        """With a follower, digests are taken."""
        ledger = self._ledger
        paths = list(self._sizes)
        outlines = self._plan.units.outlines
        lost = [path for path, kept in zip(paths, overlapped(self._survives, paths), strict=True) if not kept]
        begun = overlapped(lambda path: self._target.begin(path, self._sizes[path]), lost)
        ledger.note_uploads(dict(zip(lost, begun, strict=True)))
        ledger.save()
        written = self._queue(follower is not None)
        to_write = sum(
            part.size for n in self._moves for part in outlines[n] for at in part.places if at not in written.get(n, ())
        )
        kept = sum(self._plan.sizes.values()) - to_write
        if kept:
            progress.note(f"Continuing an earlier run: {len(self._moves)} of {len(outlines)} units are left")
        progress.start("Converting", to_write)
        try:
            with ledger.saving(to_write):
                receipts = self._work(executor, progress, follower)
        except UploadGoneError as error:
            ledger.note_uploads({error.path: None})
            ledger.save()  # this raises first if the cause is a successor
            raise
        read_bytes = sum(r.read_bytes for r in receipts)
        requests = sum(r.requests for r in receipts)
        return Moved(
            read_bytes, kept, requests + len(lost) + len(paths), frozenset().union(*(r.kernels for r in receipts))
        )

    @gc_paused()
    def _queue(self, digests: bool) -> dict[int, set[Place]]:
        """Fill the backlog with the units that are left. Returns the places that those need not write."""
        ledger = self._ledger
        units = self._plan.units
        written = dict[int, set[Place]]()
        plain = Moves(units, self._plan.budget, dict(ledger.uploads), written, False)
        digesting = dataclasses.replace(plain, digests=True)
        for number, parts in enumerate(units.outlines):
            moves = digesting if digests and number not in ledger.digested else plain
            if (done := number in ledger.done) or self._kept:
                places = [(place, self._is_written(place, part, done)) for part in parts for place in part.places]
                if done and moves is plain and all(there for _, there in places):
                    continue
                written[number] = {place for place, there in places if there}
            self._moves[number] = moves
            for path in self._paths(number):
                self._awaited[path] += 1
                if number >= units.first_closing:
                    self._closers[path] = number
            if number < units.first_closing:
                self._backlog.append((moves, number))
        return written

    def _work(self, executor: Executor, progress: Progress, follower: Follower | None) -> list[Receipt]:
        receipts = []
        unfinished = len(self._plan.sizes)

        def finished(paths: list[str]) -> None:
            nonlocal unfinished
            unfinished -= len(paths)
            if follower and paths:
                follower.follow(paths, self._backlog, last=not unfinished)

        def note(numbers: list[int], receipt: Receipt) -> None:
            self._ledger.note_receipt(numbers, receipt, self._moves[numbers[0]].digests)
            progress.advance(receipt.write_bytes)
            receipts.append(receipt._replace(tags=[], crcs=[]))
            self._awaited.subtract(paths := [path for number in numbers for path in self._paths(number)])
            finished(self._advance(dict.fromkeys(paths)))

        finished(self._advance(self._plan.sizes))
        for series, numbers, total in executor.work(self._backlog):
            if isinstance(series, Moves):
                note(numbers, total)
            elif series is self._closing:
                for number in numbers:
                    del self._closings[number]
                    note([number], total[number])
            elif series is self._finishing:
                finished([self._finishes[number].path for number in numbers])
            elif follower:
                follower.take(numbers, total)
        return receipts

    def _advance(self, paths: Iterable[str]) -> list[str]:
        """Hand out what these files are now ready for. Returns those that are finished."""
        finished = []
        for path in paths:
            if (closer := self._closers.get(path)) is not None:
                if all(self._awaited[other] == 1 for other in self._paths(closer)):
                    for other in self._paths(closer):
                        del self._closers[other]
                    self._closings[closer] = self._moves[closer].task(closer, self._ledger.crcs)
                    self._backlog.add(self._closing, [closer], first=True)
            elif not self._awaited[path] and path in self._sizes:
                number = len(self._finishes)
                self._finishes[number] = FinishTask(path, self._ledger.uploads[path], self._tags(path))
                self._backlog.add(self._finishing, [number], first=True)
            elif not self._awaited[path]:
                finished.append(path)
        return finished

    def _paths(self, number: int) -> set[str]:
        return {place[0] for part in self._plan.units.outlines[number] for place in part.places}

    def _survives(self, path: str) -> bool:
        """Whether the file's recorded upload is still open, or was finished. It may instead have expired."""
        if (upload := self._ledger.uploads.get(path)) is None:
            return False
        if self._has(path, self._sizes[path]) and all(
            (path, upload, part + 1) in self._ledger.tags for part in range(self._plan.parts[path])
        ):
            return True
        return self._ledger.is_open(self._target, path)

    def _has(self, path: str, size: int) -> bool:
        return path in self._present and self._present[path].size == size

    def _tags(self, path: str) -> list[str]:
        return [self._ledger.tags[path, self._ledger.uploads[path], part + 1] for part in range(self._plan.parts[path])]

    def _is_written(self, place: Place, part: UnitPart, done: bool) -> bool:
        if place.path in self._kept or not done:
            return place.path in self._kept
        if place.part:
            return (place.path, self._ledger.uploads[place.path], place.part) in self._ledger.tags
        return self._has(place.path, part.size)
