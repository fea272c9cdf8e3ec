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
    measures: Recipes = {}
    for op, _ in recipes:
        for largest in op.within(Largest):
            for values, shape in largest.tensors:
                measures[_first_input(values)] = Recipe(values, shape)
        for grown in op.within(Grown):
            measures[_first_input(grown) + _SUMS] = Recipe(ColumnSums(grown.base, grown.shape[1]), grown.shape)
    return measures


def _first_input(op: Op) -> str:
    return op.inputs[0].tensor


def share(want: Want, box: Box, fetch: Fetch) -> Any:
    """The measure of one band. Those of a tensor add up."""
    if isinstance(want.op, ColumnSums):
        return want.op.apply(box, fetch)
    bits = kernels.rows(want.op.apply(box, fetch))
    return Distance(float(quantise.largest(want.op, bits, bits.shape).max()))


def given(op: Op, measured: Measured) -> Op:
    """The operation, with what it needs to know of whole tensors."""

    def fill(inner: Any) -> Any:
        if type(inner) is Grown:
            return dataclasses.replace(inner, mean=inner.mean_of(measured[_first_input(inner) + _SUMS]))
        if type(inner) is Largest:
            largest = max(measured[_first_input(values)].largest for values, _ in inner.tensors)
            return dataclasses.replace(inner, value=largest)
        return inner

    return op.rebuilt(fill) if measured else op


def needs_any(op: Op) -> bool:
    """Whether it needs a measure. Each tensor that is measured has one such operation among its components."""
    return isinstance(op, Overall) or bool(op.within(Grown))
