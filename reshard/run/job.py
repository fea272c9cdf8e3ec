"""A conversion from start to finish: check, move, read back, publish."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from reshard.digest import MODULUS
from reshard.planner.plan import Plan
from reshard.planner.units import Fragment, Unit
from reshard.progress import Progress
from reshard.run import journal, manifest, publish, readback
from reshard.run.digests import Digester
from reshard.run.executor import Executor
from reshard.run.move import TARGET, MoveTask, Receipt
from reshard.run.worker import Setup, Worker
from reshard.storage import Store


@dataclass
class Outcome:
    manifest: dict[str, Any] = field(default_factory=dict)
    read_bytes: int = 0  # of the source, in this run
    write_bytes: int = 0  # in this run
    resumed_bytes: int = 0  # written by earlier runs, and kept
    requests: int = 0  # as Plan.costs counts them
    workers: int = 0


@dataclass(frozen=True)
class FinishTask:
    path: str
    upload: str
    tags: list[str]

    def run(self, worker: Worker) -> None:
        worker.stores[TARGET].finish(self.path, self.upload, self.tags)


def run_job(
    plan: Plan,
    target: Store,
    options: Mapping[str, Any],
    start: Callable[[Setup], Executor],
    progress: Progress,
    *,
    verify: bool,
    overwrite: bool,
) -> Outcome:
    """`options` are the user's choices that decide the bytes. The executor is closed before this returns."""
    identity = manifest.identity(plan, options)
    weights = target.child(plan.target.folder) if plan.target.folder else target
    setup = Setup((plan.source.store, target, weights), plan.budget.memory)
    if not overwrite and (record := publish.finished(target, identity)):
        if verify and record["verify"]["level"] == "none":
            with start(setup) as executor:
                digester = Digester(executor, plan.budget, progress)
                record = _verified(plan, target, identity, readback.source_digests(plan, digester), {}, digester)
            manifest.write(target, record)
        return Outcome(record, resumed_bytes=plan.write_bytes)
    stale = publish.check_room(plan, target, identity, overwrite)
    with start(setup) as executor:
        digester = Digester(executor, plan.budget, progress)
        checked = readback.check_replicas(plan, digester, thorough=verify)
        publish.remove(target, stale)
        journal.write(target, identity, plan.paths(), {})
        uploads = {path: target.begin(path, size) for path, size in plan.multipart().items()}
        journal.write(target, identity, plan.paths(), uploads)
        receipts = _move(plan, uploads, executor, progress, verify)
        for path, data in plan.target.small_files.items():
            target.put(path, data)
        if verify:
            after, before = (_sum([receipt[i] for receipt in receipts]) for i in (2, 3))
            record = _verified(plan, target, identity, after, before, digester)
        else:
            record = manifest.build(plan, identity, {}, {})
        workers = executor.workers
    publish.publish(plan, target, record)
    small = len(plan.target.small_files) + len(plan.target.entry_files) + 1
    requests = checked.requests + sum(receipt.requests for receipt in receipts) + 2 * len(uploads) + small
    read_bytes = checked.bytes + sum(receipt.read_bytes for receipt in receipts)
    return Outcome(record, read_bytes, plan.write_bytes, 0, requests, workers)


def _move(
    plan: Plan, uploads: Mapping[str, str], executor: Executor, progress: Progress, digests: bool
) -> list[Receipt]:
    receipts: list[Receipt] = []
    crcs: dict[Fragment, int] = {}

    def task(unit: Unit) -> MoveTask:
        own = {place.path: uploads[place.path] for output in unit.outputs for place in output.places if place.part}
        known = {f: crcs[f] for output in unit.outputs for f in output.foreign_fragments} if unit.closing else {}
        return MoveTask(unit, plan.budget, own, known, digests)

    progress.start("Converting", sum(unit.write_bytes for unit in plan.units))
    for closing in (False, True):
        for _, receipt in executor.run(task(unit) for unit in plan.units if unit.closing == closing):
            receipts.append(receipt)
            crcs.update((Fragment(*entry[:3]), entry[3]) for entry in receipt.crcs)
            progress.advance(receipt.write_bytes)
    tags: dict[str, list[str]] = {path: [] for path in uploads}
    for path, _, tag in sorted(tag for receipt in receipts for tag in receipt.tags):
        tags[path].append(tag)
    list(executor.run(FinishTask(path, uploads[path], tags[path]) for path in uploads))
    return receipts


def _sum(shares: list[Any]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for share in shares:
        total.update(share)
    return {name: value % MODULUS for name, value in total.items()}


def _verified(
    plan: Plan,
    target: Store,
    identity: Mapping[str, Any],
    after: Mapping[str, int],
    before: Mapping[str, int],
    digester: Digester,
) -> dict[str, Any]:
    result = readback.read_back(plan, target, after, digester)
    return manifest.build(plan, identity, after, before) | {"verify": {"level": "bytes", "ok": True, "bytes": result}}
