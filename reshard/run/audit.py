"""Prove bytes that were made under another identity, by making them again from the source and comparing."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from reshard.checkpoint.checkpoint import TARGET
from reshard.dtypes import Values
from reshard.planner.outlines import Fragment, Place
from reshard.planner.plan import Plan
from reshard.planner.units import Unit
from reshard.run.checks.readback import measure
from reshard.run.checks.scan import Scanner
from reshard.run.commit.receipts import Ledger
from reshard.run.commit.state import TargetState
from reshard.run.mover.move import MoveTask, PartTag, Receipt, foreign_fragments_of, places_of
from reshard.run.mover.worker import Worker
from reshard.storage import FileInfo
from reshard.storage.parallel import overlapped


@dataclass
class Proved:
    """What a target holds already of a plan's weights."""

    files: set[str] = field(default_factory=set)  # finished ones, that are right in every byte
    uploads: dict[str, str] = field(default_factory=dict)  # open ones, of which some part is right
    receipts: dict[int, Receipt] = field(default_factory=dict)  # by unit, with the tags of those parts
    read_bytes: int = 0
    wrong: bool = False  # whether any of the bytes that were compared differ


@dataclass(frozen=True)
class AuditTask(MoveTask):
    """Compares where a MoveTask writes. Its receipt's tags are of the places that hold the right bytes already."""

    finished: Mapping[str, FileInfo]  # files that are no longer being written
    tags: Mapping[tuple[str, int], str]  # of the parts of `uploads`
    sizes: Mapping[str, int]

    def _write(self, buffers: list[Values], worker: Worker) -> list[PartTag]:
        right = []
        for output, buffer in zip(self.unit.outputs, buffers, strict=True):
            for place in output.places:
                if self._holds(worker, place, buffer):
                    right.append(PartTag(place.path, place.part, self.tags.get((place.path, place.part), "")))
        return right

    def _holds(self, worker: Worker, place: Place, data: Values) -> bool:
        path = place.path
        if path in self.finished:
            return self._file_holds(worker, place, data)
        tag = self.tags.get((path, place.part))
        if tag is None:
            return False
        target = worker.writer(TARGET)
        return target.holds_part(path, self.uploads[path], self.sizes[path], place.offset, tag, data.data)

    def _file_holds(self, worker: Worker, place: Place, data: Values) -> bool:
        store = worker.stores[TARGET]
        file = self.finished[place.path]
        data = data[: max(file.size - place.offset, 0)]  # the file may be cut short
        step = self.budget.reads // 2
        with worker.for_reads.borrowed() as room:
            for at in range(0, len(data), step):
                expected = data[at : at + step]
                [stored] = room.cut([(place.offset + at, len(expected))])
                store.read_into(place.path, place.offset + at, stored.data, file.version)
                if not np.array_equal(expected, stored):
                    return False
        return True


def audit(plan: Plan, state: TargetState, scanner: Scanner, cut_short: bool = False) -> Proved:
    """Which of the plan's weights the target holds already. Nothing is written.

    With `cut_short`, a file that lacks its end counts as right if the rest is.
    """
    finished = {}
    for path, size in plan.sizes.items():
        info = state.files.get(path)
        if info is None:
            continue
        if info.size == size or (cut_short and info.size < size):
            finished[path] = info
    uploads, tags = _open_parts(state, plan.sizes.keys() - finished.keys())
    return _Prover(plan, finished, uploads, tags).prove(scanner)


def audit_files(plan: Plan, files: Mapping[str, FileInfo], scanner: Scanner) -> Proved:
    """Which of these finished files hold the plan's weights. The workers' target need only be read."""
    finished = {path: info for path, info in files.items() if info.size == plan.sizes.get(path)}
    return _Prover(plan, finished, {}, {}).prove(scanner)


@dataclass
class _Prover:
    """Runs again each unit that has written to these files or parts."""

    plan: Plan
    finished: Mapping[str, FileInfo]
    uploads: Mapping[str, str]
    tags: Mapping[tuple[str, int], str]
    crcs: dict[Fragment, int] = field(default_factory=dict)
    right_parts: Counter[str] = field(default_factory=Counter)  # how many, by path

    def prove(self, scanner: Scanner) -> Proved:
        units = self.plan.units
        proved = Proved(read_bytes=measure(self.plan, scanner).bytes)
        self._run(range(units.first_closing), "Proving earlier work", scanner, proved)
        self._run(range(units.first_closing, len(units)), "Proving zip directories", scanner, proved)
        proved.files = {path for path in self.finished if self.right_parts[path] == (self.plan.parts[path] or 1)}
        proved.uploads = {path: upload for path, upload in self.uploads.items() if self.right_parts[path]}
        return proved

    def _run(self, units: range, label: str, scanner: Scanner, proved: Proved) -> None:
        numbers = []
        tasks = []
        for number in units:
            if task := self._task(self.plan.units[number]):
                numbers.append(number)
                tasks.append(task)
        if tasks:
            scanner.progress.start(label, sum(task.unit.write_bytes for task in tasks))
        for position, receipt in scanner.executor.run(tasks):
            self.right_parts.update(tag.path for tag in receipt.tags)
            for *fragment, crc in receipt.crcs:
                self.crcs[Fragment(*fragment)] = crc
            open_parts = [tag for tag in receipt.tags if tag.path in self.uploads]
            proved.receipts[numbers[position]] = receipt._replace(tags=open_parts)
            if len(receipt.tags) < len(self._written_places(tasks[position].unit)):
                proved.wrong = True
            proved.read_bytes += receipt.read_bytes
            scanner.progress.advance(receipt.write_bytes)

    def _written_places(self, unit: Unit) -> list[Place]:
        """Those of the unit's places that hold something to compare with."""
        return [
            place for place in places_of(unit) if place.path in self.finished or (place.path, place.part) in self.tags
        ]

    def _task(self, unit: Unit) -> AuditTask | None:
        """None if there is nothing to compare, or if the unit needs a CRC that no proved unit has given."""
        places = self._written_places(unit)
        fragments = foreign_fragments_of(unit) if unit.closing else []
        if not places or any(fragment not in self.crcs for fragment in fragments):
            return None
        parts = [(place.path, place.part) for place in places if place.path not in self.finished]
        return AuditTask(
            unit=unit,
            budget=self.plan.budget,
            uploads={path: self.uploads[path] for path, _ in parts},
            crcs={fragment: self.crcs[fragment] for fragment in fragments},
            take_digests=True,
            finished={place.path: self.finished[place.path] for place in places if place.path in self.finished},
            tags={part: self.tags[part] for part in parts},
            sizes={path: self.plan.sizes[path] for path, _ in parts},
        )


def _open_parts(state: TargetState, paths: set[str]) -> tuple[dict[str, str], dict[tuple[str, int], str]]:
    """The uploads to these files that an unfinished job has left open, and the tags of their parts."""
    if state.job is None:
        return {}, {}
    ledger = Ledger.left_by(state.target, state.job, state.files)
    recorded = sorted(paths & ledger.uploads.keys())
    still_open = overlapped(lambda path: ledger.is_open(state.target, path), recorded)
    uploads = {path: ledger.uploads[path] for path, is_open in zip(recorded, still_open, strict=True) if is_open}
    tags = {(path, part): tag for (path, upload, part), tag in ledger.tags.items() if uploads.get(path) == upload}
    return uploads, tags
