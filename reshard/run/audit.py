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
from reshard.run.mover.move import MoveTask, Receipt
from reshard.run.mover.worker import Worker
from reshard.storage import FileInfo
from reshard.storage.parallel import overlapped


@dataclass
class Proved:
    files: set[str] = field(default_factory=set)  # finished ones, that are right in every byte
    uploads: dict[str, str] = field(default_factory=dict)  # open ones, of which some part is right
    receipts: dict[int, Receipt] = field(default_factory=dict)  # by unit, with the tags of those parts
    read_bytes: int = 0
    wrong: bool = False  # whether any of the bytes that were compared differ


@dataclass(frozen=True)
class AuditTask(MoveTask):
    """Its receipt's tags are of the places that hold the right bytes already."""

    finished: Mapping[str, FileInfo]  # files that are no longer being written
    tags: Mapping[tuple[str, int], str]  # of the parts of `uploads`
    sizes: Mapping[str, int]

    def _write(self, buffers: list[Values], worker: Worker) -> list[tuple[str, int, str]]:
        return [
            (place.path, place.part, self.tags.get((place.path, place.part), ""))
            for output, buffer in zip(self.unit.outputs, buffers, strict=True)
            for place in output.places
            if self._holds(worker, place, buffer)
        ]

    def _holds(self, worker: Worker, place: Place, data: Values) -> bool:
        path, offset, part = place
        if path in self.finished:
            store = worker.stores[TARGET]
            size, version = self.finished[path]
            data = data[: max(size - offset, 0)]
            step = self.budget.reads // 2
            runs = ((at, data[at : at + step]) for at in range(0, len(data), step))
            return all(
                np.array_equal(run, np.frombuffer(store.read(path, offset + at, len(run), version), np.uint8))
                for at, run in runs
            )
        tag = self.tags.get((path, part))
        if tag is None:
            return False
        return worker.writer(TARGET).holds_part(path, self.uploads[path], self.sizes[path], offset, tag, data.data)


def audit(plan: Plan, state: TargetState, scanner: Scanner, cut_short: bool = False) -> Proved:
    """Which of the plan's weights the target holds already. Nothing is written.

    With `cut_short`, a file that lacks its end counts as right if the rest is.
    """
    sizes = plan.sizes
    finished = {
        path: info
        for path, info in state.files.items()
        if path in sizes and (info.size == sizes[path] or (cut_short and info.size < sizes[path]))
    }
    uploads, tags = _open_parts(state, sizes.keys() - finished.keys())
    return _prove(plan, finished, uploads, tags, scanner)


def audit_files(plan: Plan, files: Mapping[str, FileInfo], scanner: Scanner) -> Proved:
    """Which of these finished files hold the plan's weights. The workers' target need only be read."""
    finished = {path: info for path, info in files.items() if info.size == plan.sizes.get(path)}
    return _prove(plan, finished, {}, {}, scanner)


def _prove(
    plan: Plan,
    finished: Mapping[str, FileInfo],
    uploads: Mapping[str, str],
    tags: Mapping[tuple[str, int], str],
    scanner: Scanner,
) -> Proved:
    sizes = plan.sizes
    proved = Proved(read_bytes=measure(plan, scanner).bytes)
    crcs = dict[Fragment, int]()
    right = Counter[str]()

    def task(unit: Unit) -> AuditTask | None:
        places = [(place.path, place.part) for output in unit.outputs for place in output.places]
        needed = {f for output in unit.outputs for f in output.foreign_fragments} if unit.closing else set()
        whole = {path: finished[path] for path, _ in places if path in finished}
        parts = {place: tags[place] for place in places if place in tags}
        if not (whole or parts) or needed - crcs.keys():
            return None
        ids = {path: uploads[path] for path, _ in parts}
        lengths = {path: sizes[path] for path, _ in parts}
        return AuditTask(unit, plan.budget, ids, {f: crcs[f] for f in needed}, True, whole, parts, lengths)

    def compared(unit: Unit) -> int:
        places = [place for output in unit.outputs for place in output.places]
        return sum(place.path in finished or (place.path, place.part) in tags for place in places)

    for closing in (False, True):
        stage = range(plan.units.first_closing, len(plan.units)) if closing else range(plan.units.first_closing)
        tasks = {n: made for n in stage if (made := task(plan.units[n]))}
        numbers = list(tasks)
        total = sum(made.unit.write_bytes for made in tasks.values())
        if tasks:
            scanner.progress.start("Proving zip directories" if closing else "Proving earlier work", total)
        for position, receipt in scanner.executor.run(list(tasks.values())):
            right.update(path for path, _, _ in receipt.tags)
            crcs.update((Fragment(*entry[:3]), entry[3]) for entry in receipt.crcs)
            proved.receipts[numbers[position]] = receipt._replace(tags=[t for t in receipt.tags if t[0] in uploads])
            proved.wrong |= len(receipt.tags) < compared(tasks[numbers[position]].unit)
            proved.read_bytes += receipt.read_bytes
            scanner.progress.advance(receipt.write_bytes)
    proved.files = {path for path in finished if right[path] == (plan.parts[path] or 1)}
    proved.uploads = {path: upload for path, upload in uploads.items() if right[path]}
    return proved


def _open_parts(state: TargetState, paths: set[str]) -> tuple[dict[str, str], dict[tuple[str, int], str]]:
    if state.job is None:
        return {}, {}
    ledger = Ledger.left_by(state.target, state.job, state.files)
    recorded = sorted(paths & ledger.uploads.keys())
    still_open = overlapped(lambda path: ledger.is_open(state.target, path), recorded)
    uploads = {path: ledger.uploads[path] for path, alive in zip(recorded, still_open, strict=True) if alive}
    return uploads, {
        (path, part): tag for (path, upload, part), tag in ledger.tags.items() if uploads.get(path) == upload
    }
