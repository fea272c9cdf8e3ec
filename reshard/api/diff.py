"""reshard.diff"""

import math
from typing import Any, Unpack

from reshard.api.comparing import B, compare
from reshard.api.options import Location, SourceOptions, StoreOptions, WorkerOptions, check
from reshard.api.results import Difference
from reshard.api.sources import open_pair
from reshard.api.workers import budget_of, start_executor
from reshard.formats.checkpoint import Checkpoint
from reshard.model import Shape, matrix
from reshard.pieces import Box
from reshard.planner import reads, recipes
from reshard.progress import Progress
from reshard.run.digests import Digester, in_store
from reshard.run.distance import Both, Distance, DistanceTask, side_by_side
from reshard.run.mover.stream import Traffic
from reshard.run.mover.worker import Setup


class DiffOptions(SourceOptions, WorkerOptions, total=False):
    pass


def diff(a: Location, b: Location, *, dst_options: StoreOptions = None, **options: Unpack[DiffOptions]) -> Difference:
    """Which tensors of two checkpoints differ in value, and by how much."""
    check(options, DiffOptions)
    budget = budget_of(options)
    first, second = open_pair(a, b, {**options, "dst_options": dst_options})
    setup = Setup((first.store, second.store), budget.memory)
    with (
        Progress(options.get("progress", False)) as progress,
        start_executor(setup, options, first.adapter) as executor,
    ):
        digester = Digester(executor, budget, progress)
        found = compare(first, second, digester)
        unequal = {m["tensor"]: m for m in found.mismatches if m["kind"] in ("values", "misplaced")}
        # Digests say nothing of how much a cast has rounded, so those tensors are measured too.
        measured = {name: shape for name, shape in found.shapes.items() if name in unequal or name in found.converted}
        distances = _measure(first, second, measured, digester)
    different = [
        (unequal.get(name) or {"tensor": name, "kind": "rounding", "message": f"{name} differs by rounding"})
        | _errors(distance)
        for name, distance in distances.items()
        if distance.unequal or name in unequal
    ]
    different += [m for m in found.mismatches if m["kind"] in ("shape", "replica")]
    first_mismatch = next(iter(found.mismatches + different), None)
    return Difference(
        first_mismatch is None,
        len(found.shapes),
        found.only_in_a,
        found.only_in_b,
        different,
        first_mismatch,
        found.warnings,
    )


def _measure(a: Checkpoint, b: Checkpoint, shapes: dict[str, Shape], digester: Digester) -> dict[str, Distance]:
    wants = [
        reads.Want(
            Both(recipes.values(a, name, "fp32"), recipes.values(b, name, "fp32")), Box.whole(*matrix(shape)), name
        )
        for name, shape in shapes.items()
    ]
    stored = side_by_side(a.tensors, in_store(b, B), (part for name in shapes for part in recipes.as_stored(b, name)))
    batches = list(reads.schedule(wants, stored, digester.budget.reads // 2))
    distances = dict.fromkeys(shapes, Distance())
    for found in digester.each(DistanceTask, batches, "Measuring", Traffic()):
        distances |= {name: distances[name].plus(distance) for name, distance in found.items()}
    return distances


def _errors(distance: Distance) -> dict[str, Any]:
    """None where one side is not finite, or A is all zero: JSON has no infinity."""
    relative = math.sqrt(distance.squared_error / distance.squared_norm) if distance.squared_norm else math.inf
    return {
        "max_error": distance.largest if math.isfinite(distance.largest) else None,
        "relative_error": relative if math.isfinite(relative) else None,
        "values": distance.unequal,
    }
