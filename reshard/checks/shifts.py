"""Find out whether norms can change between their plain form and minus one in their own 16 bits, and lose nothing."""

import dataclasses
from collections.abc import Collection

from reshard.checks.distance import Both, distance
from reshard.checks.scan import Scanner
from reshard.dtypes import SIZE
from reshard.encodings.minus_one import MinusOne, Shift, minus_one
from reshard.formats.checkpoint import Checkpoint
from reshard.planner import probes
from reshard.planner.budget import Budget
from reshard.planner.recipes import Recipe
from reshard.progress import Progress
from reshard.run.executor import LocalExecutor
from reshard.run.mover.worker import Setup


def with_exact_shifts(source: Checkpoint, in_target: Collection[str], budget: Budget) -> Checkpoint:
    """The source, marked so that those norms keep their type, if none of them needs fp32.

    `in_target` are the tensors that the target stores minus one. They are few and small, so the driver reads them.
    """
    in_source = {name for name in source.encodings if isinstance(source.encoding(name), MinusOne)}
    changing = sorted(name for name in in_source.symmetric_difference(in_target) if name in source.tensors)
    narrow = [name for name in changing if SIZE[source.tensors[name].dtype] == 2 and name not in source.updates]
    if not narrow or narrow != changing or not source.files:
        return source
    pairs = {}
    for name in narrow:
        stored = source.copy(name)
        by = 1 if name in in_source else -1
        both = Both(Shift(stored, by, stored.dtype), Shift(stored, by, "fp32"))
        pairs[name] = Recipe(both, source.tensors[name].shape)
    with LocalExecutor(Setup(source.stores(), budget.memory)) as executor:
        scanner = Scanner(executor, budget, Progress())
        rounding = scanner.scan(distance, probes.whole(pairs, budget, source), "Measuring", budget.band // 4)
    if any(found.unequal for found in rounding.values()):
        return source
    decoded = {name: minus_one(source.tensors[name].dtype) for name in narrow if name in in_source}
    return dataclasses.replace(source, encodings={**source.encodings, **decoded}, exact_shifts=frozenset(narrow))
