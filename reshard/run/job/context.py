"""What the steps of a job share, and what they have found so far."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from reshard import gap_names, gaps
from reshard.checkpoint.checkpoint import TARGET, Checkpoint
from reshard.gaps import Gap
from reshard.gc import gc_seldom
from reshard.planner.budget import Lanes
from reshard.planner.plan import Plan
from reshard.progress import Progress
from reshard.run import manifest
from reshard.run.checks.by_file import WRITTEN
from reshard.run.checks.scan import Scanner
from reshard.run.executor import Executor
from reshard.run.identity import Identity
from reshard.run.mover.worker import Setup
from reshard.sources.detect import open_checkpoint
from reshard.storage import Reader, Writer


@dataclass
class Outcome:
    """What a job has done. Its steps fill it in."""

    checks: dict[str, Any] = field(default_factory=dict)  # those that this run made, by level
    read_bytes: int = 0  # of the source, in this run
    write_bytes: int = 0  # in this run
    resumed_bytes: int = 0  # written by earlier runs, and kept
    requests: int = 0  # as Plan.costs counts them
    workers: int = 0
    quantisation: dict[str, Any] | None = None
    kernels: frozenset[str] = frozenset()  # those that the movers ran
    warnings: list[str] = field(default_factory=list)
    published: bool = True
    gaps: list[Gap] = field(default_factory=list)  # those that the work found, all accepted


@dataclass(frozen=True)
class Context:
    """One job: what it writes and where, and how it is checked."""

    plan: Plan
    target: Writer
    identity: Identity
    start: Callable[[Setup], Executor]
    progress: Progress
    verify: bool
    forward: Callable[[Checkpoint], dict[str, Any]] | None  # checks what was written
    again: bool = True  # whether checks that an earlier run has passed are made again
    outcome: Outcome = field(default_factory=Outcome)

    def workers(self, written: Reader, read: Reader) -> contextlib.AbstractContextManager[Scanner]:
        """Workers that write weights to one store, and read the checkpoint back from another."""
        folder = self.plan.target.folder
        weights = read.child(folder) if folder else read
        return self._workers(written, weights)

    def readers(self, weights: Reader) -> contextlib.AbstractContextManager[Scanner]:
        """Workers that read a folder of weights which is in the target already."""
        return self._workers(self.target, weights)

    @contextlib.contextmanager
    def _workers(self, written: Reader, weights: Reader) -> Iterator[Scanner]:
        plan = self.plan
        stores = plan.source.stores() | {TARGET: written, WRITTEN: weights}
        executor = self.start(Setup(stores, plan.budget.memory, self._lanes()))
        try:
            self.progress.record(f"Starting {executor.workers} workers")
            with gc_seldom():
                yield Scanner(executor, plan.budget, self.progress)
            self.outcome.workers = executor.workers
        except BaseException:
            executor.kept = False  # only closing it shows that no task still writes
            raise
        finally:
            if not executor.kept:
                with plan.source.store.stopping(), self.target.stopping():
                    executor.close()

    def _lanes(self) -> Lanes:
        """A disk takes a write so soon that more of them at once would only add memory."""
        if not self.target.remote:
            return Lanes.even(self.plan.budget.lanes)
        stores = (*self.plan.source.stores().values(), self.target)
        return self.plan.lanes(with_copies=any(store.copies_bodies for store in stores))

    def warn(self, warning: str) -> None:
        self.outcome.warnings.append(warning)
        self.progress.note(f"warning: {warning}")

    def check_forward(self, store: Reader) -> None:
        if self.forward:
            self.progress.record("Forward check: starting")
            self.outcome.checks["forward"] = self.forward(open_checkpoint(store))

    def require_accepted(self, late_gaps: list[Gap]) -> None:
        """Go on with these gaps if the user has accepted them."""
        gaps.require_accepted(late_gaps, self.plan.request.accept)
        self.outcome.gaps += late_gaps

    def recall_failure(self, earlier: dict[str, Any]) -> None:
        """Weights that have failed a forward check are known to be wrong, until they pass one."""
        failed = earlier.get("forward")
        if self.forward or not failed or failed["ok"]:
            return
        cause = failed["first_mismatch"]["message"].rstrip(".")
        sentence = f"An earlier forward check of this conversion failed, and none has passed since: {cause}."
        self.require_accepted([Gap(gap_names.FAILED_FORWARD_CHECK, sentence)])

    def finished(self, record: dict[str, Any], checks: dict[str, Any]) -> dict[str, Any]:
        """The manifest as it is to be written."""
        return manifest.finished(record, self.plan, self.target, checks, self.outcome.gaps)
