"""The first of two passes: the largest magnitude of each tensor whose scale depends on all of it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from reshard.ops.base import Op
from reshard.ops.quantise import Largest, Overall
from reshard.planner.recipes import Recipe, Recipes


def wanted(recipes: Iterable[Recipe]) -> Recipes:
    """The values to measure, by the name of their first stored tensor."""
    wholes = (whole for op, _ in recipes for whole in op.within(Largest))
    return {op.inputs[0].tensor: Recipe(op, shape) for whole in wholes for op, shape in whole.tensors}


def given(op: Op, largest: Mapping[str, float]) -> Op:
    def fill(held: Any) -> Any:
        if type(held) is not Largest:
            return held
        return dataclasses.replace(held, value=max(largest[part.inputs[0].tensor] for part, _ in held.tensors))

    return op.rebuilt(fill) if largest else op


def is_overall(op: Op) -> bool:
    """Each tensor that is measured has one such among its components."""
    return isinstance(op, Overall)
