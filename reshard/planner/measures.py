"""The first of two passes: what an operation must know of a whole tensor, such as its largest magnitude."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from reshard import kernels
from reshard.ops import quantise
from reshard.ops.base import Distance, Fetch, Op
from reshard.ops.quantise import Largest, Overall
from reshard.ops.tables import ColumnSums, Grown
from reshard.pieces import Box
from reshard.planner.reads import Want
from reshard.planner.recipes import Recipe, Recipes

Measured = Mapping[str, Any]
_SUMS = "#sums"


def wanted(recipes: Iterable[Recipe]) -> Recipes:
    """The values to measure, by the name of their first stored tensor."""
    found: Recipes = {}
    for op, _ in recipes:
        found |= {part.inputs[0].tensor: Recipe(part, size) for w in op.within(Largest) for part, size in w.tensors}
        found |= {g.inputs[0].tensor + _SUMS: Recipe(ColumnSums(g.base, g.shape[1]), g.shape) for g in op.within(Grown)}
    return found


def share(want: Want, box: Box, fetch: Fetch) -> Any:
    """One band's. Those of a tensor add up."""
    if isinstance(want.op, ColumnSums):
        return want.op.apply(box, fetch)
    bits = kernels.rows(want.op.apply(box, fetch))
    return Distance(float(quantise.largest(want.op, bits, bits.shape).max()))


def given(op: Op, measured: Measured) -> Op:
    def fill(held: Any) -> Any:
        if type(held) is Grown:
            return dataclasses.replace(held, mean=held.mean_of(measured[held.inputs[0].tensor + _SUMS]))
        if type(held) is Largest:
            values = (measured[part.inputs[0].tensor].largest for part, _ in held.tensors)
            return dataclasses.replace(held, value=max(values))
        return held

    return op.rebuilt(fill) if measured else op


def needs_any(op: Op) -> bool:
    """Each tensor that is measured has one such among its components."""
    return isinstance(op, Overall) or bool(op.within(Grown))
