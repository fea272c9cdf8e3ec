"""How far apart values are: those of two checkpoints, or a tensor's before and after a change of encoding."""

import typing
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from reshard import kernels
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.digest import MODULUS, digest
from reshard.dtypes import Values
from reshard.model import Shape
from reshard.ops.base import Distance, Fetch, Need, Op, cast, floats, for_kernel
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


@dataclass(frozen=True)
class Measures:
    """What one read of both sides shows of a tensor. Those of its bands add up."""

    expected: int  # the digest of A's values, in B's type
    found: int  # B's digest
    distance: Distance

    def __add__(self, other: "Measures") -> "Measures":
        expected = (self.expected + other.expected) % MODULUS
        found = (self.found + other.found) % MODULUS
        return Measures(expected, found, self.distance + other.distance)


def measured_together(
    a: Checkpoint, b: Checkpoint, shapes: Mapping[str, Shape], scanner: Scanner
) -> dict[str, Measures]:
    """The digests and the distance in one read, of those tensors whose bytes lie alike on both sides."""
    pairs = {}
    for name, shape in shapes.items():
        if _is_plain(a, name) and _is_plain(b, name):
            parts = [*a.tensors[name].main.parts, *b.tensors[name].main.parts]
            if len({part.piece.transposed for part in parts}) == 1:
                pairs[name] = Recipe(Both(values(a, name, None), values(b, name, None)), shape)
    return scanner.scan(_measures, scans.whole(pairs, scanner.budget, a, b), "Comparing")


def _is_plain(checkpoint: Checkpoint, name: str) -> bool:
    """Whether the tensor's values are stored as they are, in a type that the kernels take."""
    tensor = checkpoint.tensors[name]
    return not (tensor.encoding or tensor.updates or checkpoint.from_master) and tensor.dtype in kernels.TYPES


def _measures(want: Want, box: Box, fetch: Fetch) -> Measures:
    both = typing.cast(Both, want.op)
    expected = digest(cast(both.a, both.b.dtype).apply(box, fetch), box)
    found = digest(both.b.apply(box, fetch), box)
    return Measures(expected % MODULUS, found % MODULUS, _distance(want, box, fetch))


def are_equal(source: Checkpoint, pairs: Mapping[str, tuple[Op, Op]], budget: Budget) -> bool:
    """Whether the two operations on each of these tensors give the same values. It reads them on the driver."""
    recipes = {name: Recipe(Both(*pair), source.stored[name].shape) for name, pair in pairs.items()}
    with LocalExecutor(Setup(source.stores(), budget.memory)) as executor:
        scanner = Scanner(executor, budget, Progress())
        measured = scanner.scan(_distance, scans.whole(recipes, budget, source), "Measuring")
    return not any(distance.unequal for distance in measured.values())


def _distance(want: Want, box: Box, fetch: Fetch) -> Distance:
    both = typing.cast(Both, want.op)
    return Distance(*kernels.loops.distance(*for_kernel(both.a, box, fetch), *for_kernel(both.b, box, fetch)))
