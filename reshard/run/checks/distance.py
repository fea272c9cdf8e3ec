"""How far apart values are: those of two checkpoints, or a tensor's before and after a change of encoding."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np

from reshard import kernels
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.dtypes import Values
from reshard.model import Shape
from reshard.ops.base import Distance, Fetch, Need, Op, floats, for_kernel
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
    lean = True

    def needs(self, box: Box) -> list[Need]:
        return self.a.needs(box) + self.b.needs(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return np.stack([floats(self.a, box, fetch), floats(self.b, box, fetch)])


def distances(a: Checkpoint, b: Checkpoint, shapes: Mapping[str, Shape], scanner: Scanner) -> dict[str, Distance]:
    of_a = scanner.ready({name: Recipe(values(a, name, "fp32"), shape) for name, shape in shapes.items()}, a)
    pairs = {name: Recipe(Both(op, values(b, name, "fp32")), shape) for name, (op, shape) in of_a.items()}
    return scanner.scan(_distance, scans.whole(pairs, scanner.budget, a, b), "Measuring")


def are_equal(source: Checkpoint, pairs: Mapping[str, tuple[Op, Op]], budget: Budget) -> bool:
    """Whether the two operations on each of these tensors give the same values. It reads them on the driver."""
    recipes = {name: Recipe(Both(*pair), source.stored[name].shape) for name, pair in pairs.items()}
    with LocalExecutor(Setup(source.stores(), budget.memory)) as executor:
        scanner = Scanner(executor, budget, Progress())
        measured = scanner.scan(_distance, scans.whole(recipes, budget, source), "Measuring")
    return not any(distance.unequal for distance in measured.values())


def _distance(want: Want, box: Box, fetch: Fetch) -> Distance:
    both = cast(Both, want.op)
    return Distance(*kernels.loops.distance(*for_kernel(both.a, box, fetch), *for_kernel(both.b, box, fetch)))
