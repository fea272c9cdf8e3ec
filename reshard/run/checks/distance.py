"""How far apart values are: those of two checkpoints, or a tensor's before and after a change of encoding."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.dtypes import Values
from reshard.model import Shape
from reshard.ops.base import Distance, Fetch, Need, Op, floats
from reshard.pieces import Box
from reshard.planner import scans
from reshard.planner.budget import Budget
from reshard.planner.reads import Want
from reshard.planner.recipes import Recipe, values
from reshard.progress import Progress
from reshard.run.checks.scan import Scanner
from reshard.run.executor import LocalExecutor
from reshard.run.mover.worker import Setup


@dataclass(frozen=True)
class Both(Op):
    """The values of a tensor in A and in B, stacked."""

    a: Op
    b: Op
    dtype: str = "fp32"

    def needs(self, box: Box) -> list[Need]:
        return self.a.needs(box) + self.b.needs(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return np.stack([floats(self.a, box, fetch), floats(self.b, box, fetch)])


def distances(a: Checkpoint, b: Checkpoint, shapes: Mapping[str, Shape], scanner: Scanner) -> dict[str, Distance]:
    of_a = scanner.ready({name: Recipe(values(a, name, "fp32"), shape) for name, shape in shapes.items()}, a)
    pairs = {name: Recipe(Both(op, values(b, name, "fp32")), shape) for name, (op, shape) in of_a.items()}
    return scanner.scan(_distance, scans.whole(pairs, scanner.budget, a, b), "Measuring", scanner.budget.band // 4)


def are_equal(source: Checkpoint, pairs: Mapping[str, tuple[Op, Op]], budget: Budget) -> bool:
    """Whether the two operations on each of these tensors give the same values. It reads them on the driver."""
    recipes = {name: Recipe(Both(*pair), source.stored[name].shape) for name, pair in pairs.items()}
    with LocalExecutor(Setup(source.stores(), budget.memory)) as executor:
        scanner = Scanner(executor, budget, Progress())
        measured = scanner.scan(_distance, scans.whole(recipes, budget, source), "Measuring", budget.band // 4)
    return not any(distance.unequal for distance in measured.values())


def _distance(want: Want, box: Box, fetch: Fetch) -> Distance:
    a, b = want.op.apply(box, fetch).astype(np.float64)
    with np.errstate(invalid="ignore"):
        error = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
    error[np.isnan(error)] = np.inf
    finite = a[np.isfinite(a)]
    return Distance(
        largest=float(error.max()),
        squared_error=float((error**2).sum()),
        squared_norm=float(finite @ finite),
        unequal=int(np.count_nonzero(error)),
    )
