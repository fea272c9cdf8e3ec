"""What a conversion is given, what it gives back, and the workers that its stages share."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from reshard.checks.readback import WRITTEN
from reshard.checks.scan import Scanner
from reshard.formats.checkpoint import TARGET, Checkpoint
from reshard.formats.detect import open_checkpoint
from reshard.planner.plan import Plan
from reshard.progress import Progress
from reshard.run.executor import Executor
from reshard.run.identity import Identity
from reshard.run.mover.worker import Setup
from reshard.storage import Store


@dataclass
class Outcome:
    checks: dict[str, Any] = field(default_factory=dict)  # those that this run made, by level
    read_bytes: int = 0  # of the source, in this run
    write_bytes: int = 0  # in this run
    resumed_bytes: int = 0  # written by earlier runs, and kept
    requests: int = 0  # as Plan.costs counts them
    workers: int = 0
    warnings: list[str] = field(default_factory=list)
    published: bool = True


@dataclass(frozen=True)
class Context:
    plan: Plan
    target: Store
    identity: Identity
    start: Callable[[Setup], Executor]
    progress: Progress
    verify: bool
    forward: Callable[[Checkpoint], dict[str, Any]] | None  # checks what was written
    outcome: Outcome = field(default_factory=Outcome)

    @contextlib.contextmanager
    def workers(self, written: Store, read: Store) -> Iterator[Scanner]:
        """Workers that write weights to one store, and read the checkpoint back from another."""
        plan = self.plan
        weights = read.child(plan.target.folder) if plan.target.folder else read
        executor = self.start(Setup(plan.source.stores() | {TARGET: written, WRITTEN: weights}, plan.budget.memory))
        try:
            self.progress.record(f"Starting {executor.workers} workers")
            yield Scanner(executor, plan.budget, self.progress)
            self.outcome.workers = executor.workers
        finally:
            with plan.source.store.stopping(), self.target.stopping():
                executor.close()

    def check_forward(self, store: Store) -> None:
        if self.forward:
            self.progress.record("Forward check: starting")
            self.outcome.checks["forward"] = self.forward(open_checkpoint(store))

    def recall_failure(self, earlier: dict[str, Any]) -> None:
        if not self.forward and (failed := earlier.get("forward")) and not failed["ok"]:
            self.outcome.warnings.append(
                "An earlier forward check of this conversion failed, and reshard.json keeps that: "
                f"{failed['first_mismatch']['message']}"
            )
