"""Measure what a change of encoding rounds away, where the user asked for no rounding."""

from dataclasses import dataclass

from reshard.errors import some
from reshard.planner import probes
from reshard.planner.plan import Plan
from reshard.planner.reads import Batch
from reshard.run.executor import LocalExecutor
from reshard.run.mover.stream import Traffic, stream
from reshard.run.mover.worker import Setup, Worker


@dataclass(frozen=True)
class RoundingTask:
    batch: Batch
    band: int

    def run(self, worker: Worker) -> list[tuple[str, float]]:
        bands = stream(self.batch, worker, self.band, Traffic())
        return [(want.purpose.tensor, want.op.rounding(box, fetch)) for want, box, fetch in bands]


def rounding_warnings(plan: Plan) -> list[str]:
    """Such tensors are small, so the driver reads them itself. A rerun that starts no workers then warns too."""
    source, watched = (
        plan.source,
        {name: recipe for name, recipe in plan.recipes.items() if recipe.op.warns_of_rounding},
    )
    tasks = [RoundingTask(batch, plan.budget.band) for batch in probes.whole(watched, source.tensors, plan.budget)]
    with LocalExecutor(Setup((source.store, source.adapter or source.store), plan.budget.memory)) as executor:
        changes = [pair for _, pairs in executor.run(tasks) for pair in pairs if pair[1]]
    if not changes:
        return []
    rounded, (worst, largest) = dict(changes), max(sorted(changes), key=lambda pair: pair[1])
    names = some((name for name in watched if name in rounded), 100)
    return [
        f"The two formats store {names} in different forms, and the target's type cannot hold every value in its "
        f"form. The largest change is {largest:.3g}, in {worst}. --dtype fp32 rounds less, or not at all."
    ]
