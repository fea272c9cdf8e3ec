"""Recipes: the operation that makes each target tensor from the source."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import MASTER, is_state, split_role
from reshard.checkpoint.tensors import LogicalTensor
from reshard.dtypes import INTEGERS
from reshard.encodings.base import Encoding
from reshard.model import Shape, Weight, fused_with, module_of, weights
from reshard.ops.base import Constant, Copy, Op, Ref, cast


class Recipe(NamedTuple):
    op: Op
    shape: Shape


Recipes = dict[str, Recipe]


class SharedRecipe(NamedTuple):
    """The recipe of one tensor, which its equals in other layers and experts follow."""

    recipe: Recipe
    module: str  # of that tensor: its name up to the last dot
    inputs: list[Ref]


class SharedRecipes(Mapping[str, Recipe]):
    """A whole model's recipes. A tensor's own is made from the shared one only when it is asked for."""

    def __init__(self) -> None:
        self.shared: dict[str, SharedRecipe] = {}  # by the name of each tensor that follows it
        self.distinct: list[SharedRecipe] = []

    def add(self, recipes: Recipes) -> dict[str, SharedRecipe]:
        added = {name: SharedRecipe(recipe, module_of(name), recipe.op.inputs) for name, recipe in recipes.items()}
        self.shared.update(added)
        self.distinct += added.values()
        return added

    def inputs(self, name: str) -> list[tuple[str, str]]:
        """The source and the name of each stored tensor that it reads. This is quicker than making its recipe."""
        shared = self.shared[name]
        module = module_of(name)
        if module == shared.module:
            return list(shared.inputs)
        skipped = len(shared.module)
        return [(source, module + tensor[skipped:]) for source, tensor in shared.inputs]

    def where(self, wanted: Callable[[Op], bool]) -> Recipes:
        chosen = {id(shared) for shared in self.distinct if wanted(shared.recipe.op)}
        if not chosen:
            return {}
        return {name: self[name] for name, shared in self.shared.items() if id(shared) in chosen}

    def counted(self, wanted: Callable[[str], bool] = bool) -> list[tuple[Recipe, int]]:
        """Each distinct recipe, and how many of the tensors whose names are wanted follow it."""
        counts = Counter(id(shared) for name, shared in self.shared.items() if wanted(name))
        return [(shared.recipe, counts[id(shared)]) for shared in self.distinct]

    def op(self, name: str) -> Op:
        """The operation of a tensor's own recipe."""
        shared = self.shared[name]
        module = module_of(name)
        if module == shared.module:
            return shared.recipe.op
        return shared.recipe.op.moved(shared.module, module)

    def __getitem__(self, name: str) -> Recipe:
        return Recipe(self.op(name), self.shared[name].recipe.shape)

    def __contains__(self, name: object) -> bool:
        return name in self.shared

    def __iter__(self) -> Iterator[str]:
        return iter(self.shared)

    def __len__(self) -> int:
        return len(self.shared)


def optimizer_state(source: Checkpoint) -> dict[str, Shape]:
    """The tensors of whatever state is kept."""
    if not source.training:
        return {}
    return {name: tensor.main.shape for name, tensor in source.tensors.items() if is_state(name)}


def started(source: Checkpoint, weight: Weight, dtype: str | None) -> Op:
    """The starting value of a tensor that the source lacks: another tensor of its layer, or a constant."""
    if isinstance(weight.start, str):
        layer = ".".join(weight.name.split(".")[:2])
        return values(source, f"{layer}.{weight.start}", dtype)
    anchor = _copies(source, "embed", source.tensors["embed"])[0]
    return Constant(anchor, float(weight.start or 0), "fp32")


def as_stored(source: Checkpoint, name: str) -> Recipes:
    """A tensor's stored arrays, untouched."""
    tensor = source.tensors[name]
    copies = zip(_copies(source, name, tensor), tensor.components, strict=True)
    return {copy.ref.tensor: Recipe(copy, component.shape) for copy, component in copies}


def encoded(source: Checkpoint, name: str, shape: Shape, encoding: Encoding | None, dtype: str | None) -> Recipes:
    """The arrays that hold a tensor's values in this encoding."""
    if encoding is None:
        return {name: Recipe(values(source, name, dtype), shape)}

    def fused() -> list[tuple[Op, Shape]]:
        known = weights(source.model.arch)
        return [(values(source, other, "fp32"), known[other].shape) for other in fused_with(source.model.arch, name)]

    ops = encoding.encode(values(source, name, "fp32"), shape, dtype or values(source, name, None).dtype, fused)
    made = zip(encoding.components, ops, encoding.shapes(shape), strict=True)
    return {name + component.suffix: Recipe(op, size) for component, op, size in made}


def values(source: Checkpoint, name: str, dtype: str | None) -> Op:
    """A tensor's values in this type, with any update made. None keeps a plain type, and makes others bf16."""
    return _updated(source, name, source.tensors[name], dtype)


def _updated(source: Checkpoint, name: str, tensor: LogicalTensor, dtype: str | None) -> Op:
    op = _decoded(source, name, tensor, dtype)
    if not tensor.updates:
        return op
    last_dtype = op.dtype
    op = _decoded(source, name, tensor, "fp32")
    for number, update in enumerate(tensor.updates, 1):
        operands = [functools.partial(_updated, source, name + one.suffix, one.tensor) for one in update.operands]
        is_last = number == len(tensor.updates)  # only that one rounds
        op = update.formula(op, operands, last_dtype if is_last else "fp32")
    return op


def _decoded(source: Checkpoint, name: str, tensor: LogicalTensor, dtype: str | None) -> Op:
    if source.from_master and name + MASTER in source.tensors:
        name += MASTER
        tensor = source.tensors[name]
    copies = _copies(source, name, tensor)
    if tensor.encoding:
        if tensor.encoding.completes_weight:
            weight, _ = split_role(name)
            copies += _copies(source, weight, source.tensors[weight])
        return tensor.encoding.decode(copies, dtype)
    if tensor.dtype in INTEGERS and dtype not in INTEGERS:  # a trainer may narrow a table of int64
        dtype = "int64"
    return cast(copies[0], dtype)


def _copies(source: Checkpoint, name: str, tensor: LogicalTensor) -> list[Copy]:
    """An operation that gives each component as it is stored."""
    store = tensor.overlay or source.name
    components = zip(tensor.component_names(name), tensor.components, strict=True)
    return [Copy(Ref(store, stored_name), component.dtype) for stored_name, component in components]
