"""Write whatever of a plan's weights the ledger does not have yet."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reshard.checkpoint.checkpoint import TARGET
from reshard.gc import gc_paused
from reshard.planner.budget import Budget
from reshard.planner.outlines import Fragment, Place, UnitPart
from reshard.planner.plan import Plan
from reshard.planner.units import Output, Units
from reshard.progress import Progress
from reshard.run.checks.following import Follower
from reshard.run.commit.receipts import Ledger
from reshard.run.executor import Backlog, Executor, Listed, Series
from reshard.run.mover.move import MoveTask, Receipt, foreign_fragments_of, places_of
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
    """Join the parts of one file."""

    path: str
    upload: str
    tags: list[str]

    def run(self, worker: Worker) -> None:
        worker.writer(TARGET).finish(self.path, self.upload, self.tags)


@dataclass(frozen=True, eq=False)
class Moves(Series):
    """A MoveTask for each unit of a plan."""

    units: Units
    budget: Budget
    uploads: Mapping[str, str]
    written: Mapping[int, set[Place]]  # places that need no writing: a sibling file may be finished
    digests: bool

    def task(self, number: int, crcs: Mapping[Fragment, int] | None = None) -> MoveTask:
        unit = self.units[number]
        if skipped := self.written.get(number):
            unit = unit._replace(outputs=[_without_places(output, skipped) for output in unit.outputs])
        uploads = {place.path: self.uploads[place.path] for place in places_of(unit) if place.part}
        needed_crcs = {}
        if crcs is not None:
            needed_crcs = {fragment: crcs[fragment] for fragment in foreign_fragments_of(unit)}
        return MoveTask(unit, self.budget, uploads, needed_crcs, self.digests)

    def total(self, results: Mapping[int, Receipt]) -> Receipt:
        return Receipt.total(results.values())


def _without_places(output: Output, skipped: Collection[Place]) -> Output:
    return dataclasses.replace(output, places=[place for place in output.places if place not in skipped])


class Transfer:
    """Writes the weights. A file's closing unit follows its other units, then its parts are joined and read back."""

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
        self._closing = Listed(self._closings)
        self._finishing = Listed(self._finishes)
        self._closers: dict[str, int] = {}  # by path, the closing units that are not handed out yet
        self._awaited = Counter[str]()  # by path, the units that have yet to write to it, or to work out its CRCs
        self._moves: dict[int, Moves] = {}

    def run(
        self, executor: Executor, progress: Progress, follower: Follower | None, when_written: Callable[[], object]
    ) -> Moved:
        """Write what is left. With a follower, digests are taken, and each file is read back as it is finished."""
        ledger = self._ledger
        begun = self._begin_uploads()
        written = self._queue(digests=follower is not None)
        to_write = self._bytes_to_write(written)
        kept = sum(self._plan.sizes.values()) - to_write
        if kept:
            progress.note(f"Continuing an earlier run: {len(self._moves)} of {len(self._plan.units)} units are left")
        progress.start("Converting", to_write)
        try:
            with ledger.saving(to_write):
                receipts = self._work(executor, progress, follower, when_written)
        except UploadGoneError as error:
            ledger.note_uploads({error.path: None})
            ledger.save()  # this raises first if the cause is a successor
            raise
        finished = len(self._sizes)
        return Moved(
            read_bytes=sum(receipt.read_bytes for receipt in receipts),
            kept_bytes=kept,
            requests=sum(receipt.requests for receipt in receipts) + begun + finished,
            kernels=frozenset().union(*(receipt.kernels for receipt in receipts)),
        )

    def _begin_uploads(self) -> int:
        """Begin an upload to each file in parts that has none, or has lost it. Returns how many that is."""
        paths = list(self._sizes)
        surviving = overlapped(self._survives, paths)
        lost = [path for path, survives in zip(paths, surviving, strict=True) if not survives]
        uploads = overlapped(lambda path: self._target.begin(path, self._sizes[path]), lost)
        self._ledger.note_uploads(dict(zip(lost, uploads, strict=True)))
        self._ledger.save()
        return len(lost)

    @gc_paused()
    def _queue(self, digests: bool) -> dict[int, set[Place]]:
        """Fill the backlog with the units that are left. Returns the places that those need not write."""
        ledger = self._ledger
        units = self._plan.units
        written = dict[int, set[Place]]()
        plain = Moves(units, self._plan.budget, dict(ledger.uploads), written, digests=False)
        digesting = dataclasses.replace(plain, digests=True)
        for number, parts in enumerate(units.outlines):
            moves = digesting if digests and number not in ledger.digested else plain
            done = number in ledger.done
            if done or self._kept:
                there, is_whole = self._written_places(parts, done)
                if done and is_whole and moves is plain:
                    continue
                written[number] = there
            self._moves[number] = moves
            for path in self._paths(number):
                self._awaited[path] += 1
                if number >= units.first_closing:
                    self._closers[path] = number
            if number < units.first_closing:
                self._backlog.append((moves, number))
        return written

    def _written_places(self, parts: Iterable[UnitPart], done: bool) -> tuple[set[Place], bool]:
        """The places of a unit that hold their bytes already, and whether those are all of its places."""
        there = set()
        is_whole = True
        for part in parts:
            for place in part.places:
                if self._is_written(place, part, done):
                    there.add(place)
                else:
                    is_whole = False
        return there, is_whole

    def _bytes_to_write(self, written: Mapping[int, set[Place]]) -> int:
        outlines = self._plan.units.outlines
        size = 0
        for number in self._moves:
            skipped = written.get(number, ())
            for part in outlines[number]:
                for place in part.places:
                    if place not in skipped:
                        size += part.size
        return size

    def _work(
        self, executor: Executor, progress: Progress, follower: Follower | None, when_written: Callable[[], object]
    ) -> list[Receipt]:
        """Run the backlog, and add to it whatever each result makes possible."""
        receipts = []
        unfinished = len(self._plan.sizes)

        def note_finished(paths: list[str]) -> None:
            nonlocal unfinished
            unfinished -= len(paths)
            if paths and not unfinished:
                when_written()
            if follower and paths:
                follower.follow(paths, self._backlog, last=not unfinished)

        def note_moved(numbers: list[int], receipt: Receipt) -> None:
            self._ledger.note_receipt(numbers, receipt, self._moves[numbers[0]].digests)
            progress.advance(receipt.write_bytes)
            receipts.append(receipt._replace(tags=[], crcs=[]))
            paths: list[str] = []
            for number in numbers:
                paths += self._paths(number)
            self._awaited.subtract(paths)
            note_finished(self._advance(dict.fromkeys(paths)))

        note_finished(self._advance(self._plan.sizes))
        for series, numbers, total in executor.work(self._backlog):
            if isinstance(series, Moves):
                note_moved(numbers, total)
            elif series is self._closing:
                for number in numbers:
                    del self._closings[number]
                    note_moved([number], total[number])
            elif series is self._finishing:
                note_finished([self._finishes[number].path for number in numbers])
            elif follower:
                follower.take(numbers, total)
        return receipts

    def _advance(self, paths: Iterable[str]) -> list[str]:
        """Hand out what these files are now ready for. Returns those that are finished."""
        finished = []
        for path in paths:
            if path in self._closers:
                self._close_if_ready(self._closers[path])
            elif self._awaited[path]:
                continue
            elif path in self._sizes:
                self._join_parts(path)
            else:
                finished.append(path)
        return finished

    def _close_if_ready(self, closer: int) -> None:
        """Hand out a closing unit, if it is the last that each of its files waits for."""
        paths = self._paths(closer)
        if any(self._awaited[path] != 1 for path in paths):
            return
        for path in paths:
            del self._closers[path]
        self._closings[closer] = self._moves[closer].task(closer, self._ledger.crcs)
        self._backlog.add(self._closing, [closer], first=True)

    def _join_parts(self, path: str) -> None:
        upload = self._ledger.uploads[path]
        tags = [self._ledger.tags[path, upload, part] for part in self._part_numbers(path)]
        number = len(self._finishes)
        self._finishes[number] = FinishTask(path, upload, tags)
        self._backlog.add(self._finishing, [number], first=True)

    def _paths(self, number: int) -> set[str]:
        """The files that a unit writes to."""
        return {place.path for part in self._plan.units.outlines[number] for place in part.places}

    def _part_numbers(self, path: str) -> range:
        return range(1, self._plan.parts[path] + 1)

    def _survives(self, path: str) -> bool:
        """Whether the file's recorded upload is still open, or was finished. It may instead have expired."""
        upload = self._ledger.uploads.get(path)
        if upload is None:
            return False
        has_every_part = all((path, upload, part) in self._ledger.tags for part in self._part_numbers(path))
        if has_every_part and self._has(path, self._sizes[path]):
            return True
        return self._ledger.is_open(self._target, path)

    def _has(self, path: str, size: int) -> bool:
        return path in self._present and self._present[path].size == size

    def _is_written(self, place: Place, part: UnitPart, done: bool) -> bool:
        if place.path in self._kept:
            return True
        if not done:
            return False
        if place.part:
            return (place.path, self._ledger.uploads[place.path], place.part) in self._ledger.tags
        return self._has(place.path, part.size)
