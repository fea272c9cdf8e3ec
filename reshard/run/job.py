"""A conversion from start to finish: check, claim, move, read back, publish."""

import contextlib
import dataclasses
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from reshard.digest import MODULUS
from reshard.errors import MismatchError
from reshard.formats.side_files import MANIFEST
from reshard.planner.plan import Plan
from reshard.progress import Progress
from reshard.run import access, admission, journal, manifest, publish, readback, small_files
from reshard.run.admission import Found
from reshard.run.digests import Digester
from reshard.run.executor import Executor, LocalExecutor
from reshard.run.journal import Claim
from reshard.run.ledger import Ledger
from reshard.run.signals import stoppable
from reshard.run.transfer import Transfer
from reshard.run.worker import Setup
from reshard.storage import Store


@dataclass
class Outcome:
    manifest: dict[str, Any] = field(default_factory=dict)
    read_bytes: int = 0  # of the source, in this run
    write_bytes: int = 0  # in this run
    resumed_bytes: int = 0  # written by earlier runs, and kept
    requests: int = 0  # as Plan.costs counts them
    workers: int = 0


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
    identity = json.loads(json.dumps(manifest.identity(plan, options)))  # as it will be read back
    run = _Run(plan, target, identity, start, progress, verify)
    with stoppable((plan.source.store, target), progress.note):
        found = Found.at(target)
        if found.manifest and found.records(identity):
            if found.job is None and not overwrite and not found.lacking(plan):
                journal.sweep(target, found.files)
                return run.reuse(found.manifest)
            if found.job and found.job.sealed and not found.lacking(plan, entry_files=False):  # it died publishing
                publish.publish(plan, found.claim(found.job)[0], found.manifest)
                return run.reuse(found.manifest)
        return run.convert(found, admission.admit(plan, found, identity, overwrite))


@dataclass(frozen=True)
class _Run:
    plan: Plan
    target: Store
    identity: dict[str, Any]
    start: Callable[[Setup], Executor]
    progress: Progress
    verify: bool

    def reuse(self, record: dict[str, Any]) -> Outcome:
        """The target is finished. All that can be left to do is a check that the first run did not ask for."""
        if self.verify and record["verify"]["level"] == "none":
            with self._workers() as digester:
                record = self._verified(readback.source_digests(self.plan, digester), {}, digester)
            manifest.write(self.target, record)
        return Outcome(record, resumed_bytes=self.plan.write_bytes)

    def convert(self, found: Found, job: journal.Job) -> Outcome:
        plan, target = self.plan, self.target
        if target.remote:
            access.check_writable(target)  # now, since a cluster can take minutes to start
        with self._workers() as digester, contextlib.ExitStack() as probe:
            executor = digester.executor
            elsewhere = not isinstance(executor, LocalExecutor)
            if elsewhere:
                executor.on_every_node(access.SeeSource.of(self.identity))
            checked = readback.check_replicas(plan, digester, thorough=self.verify)
            if elsewhere:
                executor.on_every_node(probe.enter_context(access.probed(target)))
            claim, present = found.claim(dataclasses.replace(job, sealed=False))
            ledger = Ledger(claim, present)
            if ledger.started:
                publish.withdraw(claim, present.keys() & {*plan.target.entry_files, MANIFEST})
            elif found.job or found.manifest or present.keys() & set(job.files):
                publish.remove_files(claim, present)
                publish.abort_strays(claim)
            moved = Transfer(plan, target, ledger, present).run(executor, self.progress, self.verify)
            claim.check()
            small_files.write(target, plan.target.small_files)
            record = self._record(claim, ledger, digester)
            workers = executor.workers
        admission.check_source(plan, self.identity)
        publish.publish(plan, claim, record)
        small = len(plan.target.small_files) + len(plan.target.entry_files) + 1
        read_bytes, requests = checked.bytes + moved.read_bytes, checked.requests + moved.requests + small
        return Outcome(record, read_bytes, plan.write_bytes - moved.kept_bytes, moved.kept_bytes, requests, workers)

    def _record(self, claim: Claim, ledger: Ledger, digester: Digester) -> dict[str, Any]:
        if not self.verify:
            return manifest.build(self.plan, self.identity, {}, {})
        shares = [done.digests for done in ledger.done.values() if done.digests]
        try:
            return self._verified(_sum(share[0] for share in shares), _sum(share[1] for share in shares), digester)
        except MismatchError:
            claim.amend(attempt=journal.new_token())  # the receipts vouch for wrong bytes, so the next run has none
            raise

    def _verified(self, after: Mapping[str, int], before: Mapping[str, int], digester: Digester) -> dict[str, Any]:
        result = readback.read_back(self.plan, self.target, after, digester)
        proof = {"level": "bytes", "ok": True, "bytes": result}
        return manifest.build(self.plan, self.identity, after, before) | {"verify": proof}

    @contextlib.contextmanager
    def _workers(self) -> Iterator[Digester]:
        plan, target = self.plan, self.target
        weights = target.child(plan.target.folder) if plan.target.folder else target
        executor = self.start(Setup((plan.source.store, target, weights), plan.budget.memory))
        try:
            yield Digester(executor, plan.budget, self.progress)
        finally:
            with plan.source.store.stopping(), target.stopping():
                executor.close()


def _sum(shares: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for share in shares:
        total.update(share)
    return {name: value % MODULUS for name, value in total.items()}
