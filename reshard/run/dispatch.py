"""Write whatever of a plan's weights the ledger does not have yet."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reshard.formats.checkpoint import TARGET
from reshard.planner.plan import Plan
from reshard.planner.units import Fragment, Output, Place, Unit
from reshard.progress import Progress
from reshard.run.commit.receipts import Ledger
from reshard.run.executor import Executor
from reshard.run.mover.move import MoveTask
from reshard.run.mover.worker import Worker
from reshard.storage import FileInfo, Store
from reshard.storage.base import UploadGoneError
from reshard.storage.parallel import overlapped


class Moved(NamedTuple):
    read_bytes: int
    kept_bytes: int
    requests: int


@dataclass(frozen=True)
class FinishTask:
    path: str
    upload: str
    tags: list[str]

    def run(self, worker: Worker) -> None:
        worker.stores[TARGET].finish(self.path, self.upload, self.tags)


class Transfer:
    def __init__(
        self, plan: Plan, target: Store, ledger: Ledger, present: Mapping[str, FileInfo], kept: Collection[str]
    ) -> None:
        self._plan, self._target, self._ledger, self._present = plan, target, ledger, present
        self._kept = frozenset(kept)
        self._sizes = {path: size for path, size in plan.multipart().items() if path not in self._kept}
        self._parts = Counter(place.path for unit in plan.units for output in unit.outputs for place in output.places)

    def run(self, executor: Executor, progress: Progress, digests: bool) -> Moved:
        ledger, paths = self._ledger, list(self._sizes)
        lost = [path for path, kept in zip(paths, overlapped(self._survives, paths), strict=True) if not kept]
        begun = overlapped(lambda path: self._target.begin(path, self._sizes[path]), lost)
        ledger.note_uploads(dict(zip(lost, begun, strict=True)))
        ledger.save()
        left = {
            number: rest for number, unit in enumerate(self._plan.units) if (rest := self._rest(number, unit, digests))
        }
        to_write = sum(unit.write_bytes for unit in left.values())
        kept = sum(unit.write_bytes for unit in self._plan.units) - to_write
        if kept:
            progress.note(f"Continuing an earlier run: {len(left)} of {len(self._plan.units)} units are left")
        progress.start("Converting", to_write)
        try:
            with ledger.saving(to_write):
                read_bytes, requests = self._move(left, executor, progress, digests)
            list(executor.run([FinishTask(path, ledger.uploads[path], self._tags(path)) for path in paths]))
        except UploadGoneError as error:
            ledger.note_uploads({error.path: None})
            ledger.save()  # this raises first if the cause is a successor
            raise
        return Moved(read_bytes, kept, requests + len(lost) + len(paths))

    def _move(self, left: dict[int, Unit], executor: Executor, progress: Progress, digests: bool) -> tuple[int, int]:
        ledger, read_bytes, requests = self._ledger, 0, 0
        crcs: dict[Fragment, int] = {}

        def task(unit: Unit) -> MoveTask:
            uploads = {p.path: ledger.uploads[p.path] for output in unit.outputs for p in output.places if p.part}
            known = {f: crcs[f] for output in unit.outputs for f in output.foreign_fragments} if unit.closing else {}
            return MoveTask(unit, self._plan.budget, uploads, known, digests)

        for closing in (False, True):
            numbers = [number for number, unit in left.items() if unit.closing == closing]
            if closing and numbers:
                crcs.update((Fragment(*entry[:3]), entry[3]) for done in ledger.done.values() for entry in done.crcs)
            for position, receipt in executor.run([task(left[number]) for number in numbers]):
                ledger.note_receipt(numbers[position], receipt, digests)
                progress.advance(receipt.write_bytes)
                read_bytes += receipt.read_bytes
                requests += receipt.requests
        return read_bytes, requests

    def _survives(self, path: str) -> bool:
        """Whether the file's recorded upload is still open, or was finished. It may instead have expired."""
        if (upload := self._ledger.uploads.get(path)) is None:
            return False
        if self._has(path, self._sizes[path]) and all(
            (path, upload, part + 1) in self._ledger.tags for part in range(self._parts[path])
        ):
            return True
        return self._ledger.is_open(self._target, path)

    def _has(self, path: str, size: int) -> bool:
        return path in self._present and self._present[path].size == size

    def _tags(self, path: str) -> list[str]:
        return [self._ledger.tags[path, self._ledger.uploads[path], part + 1] for part in range(self._parts[path])]

    def _rest(self, number: int, unit: Unit, digests: bool) -> Unit | None:
        """The unit, writing only to the places that lack it: a sibling file may be finished. None if it is done."""
        done = self._ledger.done.get(number)
        if done is None and not self._kept:
            return unit

        def written(place: Place, output: Output) -> bool:
            if place.path in self._kept or done is None:
                return place.path in self._kept
            if place.part:
                return (place.path, self._ledger.uploads[place.path], place.part) in self._ledger.tags
            return self._has(place.path, output.size)

        outputs = [
            dataclasses.replace(output, places=[place for place in output.places if not written(place, output)])
            for output in unit.outputs
        ]
        needed = done is None or any(output.places for output in outputs) or (digests and done.digests is None)
        return unit._replace(outputs=outputs) if needed else None
