"""Decide each target tensor's type, and the operation that makes it from the source."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from reshard.checkpoint import precision
from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.checkpoint.optimizer import MASTER, is_state
from reshard.checkpoint.side_files import CONFIG
from reshard.checkpoint.tensors import ACTIVATION, LogicalTensor
from reshard.config import ModelConfig
from reshard.dtypes import INTEGERS, PLAIN_FLOATS, main_dtype
from reshard.edits.renumbering import with_like_cut_alike
from reshard.encodings import registry
from reshard.encodings.base import Encoding, settings
from reshard.engines import Misload
from reshard.errors import InputError, some
from reshard.formats.format import Format, Quantisation
from reshard.formats.registry import formats_with
from reshard.gaps import Gap
from reshard.model import Shape, Weight, fused_with, module_of, weights
from reshard.ops.base import Constant, Copy, Op, Ref, cast
from reshard.planner.request import Request


class Recipe(NamedTuple):
    op: Op
    shape: Shape


Recipes = dict[str, Recipe]


class Pattern(NamedTuple):
    """The recipe of one tensor, which its equals in other layers and experts follow."""

    recipe: Recipe
    module: str  # of that tensor: its name up to the last dot
    inputs: list[Ref]


class SharedRecipes(Mapping[str, Recipe]):
    """A whole model's. A tensor's own is made only when it is asked for."""

    def __init__(self) -> None:
        self.patterns: dict[str, Pattern] = {}
        self.distinct: list[Pattern] = []

    def add(self, recipes: Recipes) -> list[Pattern]:
        made = [Pattern(recipe, module_of(name), recipe.op.inputs) for name, recipe in recipes.items()]
        self.patterns.update(zip(recipes, made, strict=True))
        self.distinct += made
        return made

    def inputs(self, name: str) -> list[tuple[str, str]]:
        _, first, inputs = self.patterns[name]
        module = module_of(name)
        skipped = len(first)
        return [*inputs] if module == first else [(source, module + tensor[skipped:]) for source, tensor in inputs]

    def where(self, wanted: Callable[[Op], bool]) -> Recipes:
        chosen = {id(pattern) for pattern in self.distinct if wanted(pattern.recipe.op)}
        return {name: self[name] for name, pattern in self.patterns.items() if id(pattern) in chosen} if chosen else {}

    def counted(self, wanted: Callable[[str], bool] = bool) -> list[tuple[Recipe, int]]:
        """Each distinct one, and how many of the tensors whose names are wanted follow it."""
        counts = Counter(id(pattern) for name, pattern in self.patterns.items() if wanted(name))
        return [(pattern.recipe, counts[id(pattern)]) for pattern in self.distinct]

    def __getitem__(self, name: str) -> Recipe:
        recipe, first, _ = self.patterns[name]
        return recipe if (module := module_of(name)) == first else Recipe(recipe.op.moved(first, module), recipe.shape)

    def __contains__(self, name: object) -> bool:
        return name in self.patterns

    def __iter__(self) -> Iterator[str]:
        return iter(self.patterns)

    def __len__(self) -> int:
        return len(self.patterns)


class Choice(NamedTuple):
    recipes: SharedRecipes
    encodings: dict[str, Encoding]  # of each tensor that is not stored plainly
    model: Description  # with a config that tells the truth about them
    warnings: Sequence[str]
    misloads: Sequence[Misload]


def choose(source: Checkpoint, request: Request, to: Format) -> Choice:
    held = source.quantised
    (quantisation, carried) = _quantisation(source, request, to)
    model = quantisation.model
    plain = request.dtype if request.dtype in PLAIN_FLOATS else source.dtype
    imposed = {name: registry.named(kind) for name, kind in to.encodings(model, request.writing).items()}

    def type_of(name: str) -> str:
        return values(source, name, None).dtype

    dtypes = dict.fromkeys(precision.kept_in_fp32(source, plain, type_of), "fp32")
    dtypes.update(quantisation.dtypes)
    encodings = dict(quantisation.encodings)
    for name, form in imposed.items():
        encodings[name], dtypes[name] = precision.stored_in(form, source, name, plain, type_of(name))
    recipes = SharedRecipes()
    made = dict[object, list[tuple[str, Pattern]]]()

    def own(name: str, weight: Weight) -> Recipes:
        kept = name in held and not source.from_master and encodings.get(name) == held[name]
        if (weight.verbatim or kept) and not source.tensors[name].updates:
            return as_stored(source, name)
        dtype = dtypes.get(name) or (None if weight.integer or weight.verbatim else plain)
        return encoded(source, name, weight.shape, encodings.get(name), dtype)

    for name, weight in weights(model.arch).items():
        if weight.start is not None and not (to.holds_all and name in source.tensors):
            recipes.add({name: Recipe(_started(source, weight, plain), weight.shape)} if to.holds_all else {})
            continue
        module = module_of(name)
        encoding = encodings.get(name)
        alike = name[len(module) :], weight[1:], id(encoding), dtypes.get(name), _likeness(source.tensors[name])
        if encoding and weight.fused and not carried:  # its scale may depend on theirs
            alike += tuple(_likeness(source.tensors[other]) for other in fused_with(model.arch, name))  # type: ignore[assignment]
        if alike in made:
            for leaf, pattern in made[alike]:
                recipes.patterns[module + leaf] = pattern
            continue
        patterns = recipes.add(first := own(name, weight))
        if not source.from_master and all(
            ref.tensor.startswith(module) for p in patterns for ref in p.recipe.op.within(Ref)
        ):
            made[alike] = [(part[len(module) :], pattern) for part, pattern in zip(first, patterns, strict=True)]
    for name in source.activation_scales if carried else ():
        recipes.add(as_stored(source, name))
    recipes.add({name: Recipe(*literal) for name, literal in quantisation.literals.items()})
    for name, shape in optimizer_state(source).items():  # never cast
        recipes.add(encoded(source, name, shape, encodings.get(name.removesuffix(MASTER)), None))
    retyped = bool(plain or source.from_master or quantisation.dtypes)
    if retyped or source.format != to.name or CONFIG not in model.side_files:
        model = _with_dtype(model, recipes, retyped)
    return Choice(recipes, encodings, model, quantisation.warnings, quantisation.misloads)


def _likeness(tensor: LogicalTensor) -> tuple[object, ...]:
    """All that a tensor's recipe takes from its record."""
    traits: list[object] = [id(tensor.encoding), tensor.overlay]
    for component in tensor.components:
        traits.append(component.dtype)
    for formula, operands in tensor.updates:
        traits.append((formula, *[(operand.suffix, _likeness(operand.tensor)) for operand in operands]))
    return tuple(traits)


def _quantisation(source: Checkpoint, request: Request, to: Format) -> tuple[Quantisation, bool]:
    """The target's, and whether that is the source's own, untouched."""
    dtype = request.dtype
    model = source.model
    held = source.quantised
    asked = dtype in (*registry.WRITABLE, registry.LIKE)
    if request.keep_plain and not asked:
        raise InputError(f"--keep-plain is for a --dtype that quantises, and that is {dtype}. Leave it out.")
    if asked and not to.quantiser:
        titles, flags = formats_with(lambda format: format.quantiser)
        raise InputError(f"--dtype {dtype} is only for a {titles} target. Use {flags}, or another --dtype.")
    # A config from --like can describe a quantised release over plain weights.
    untouched = (held or model.dtypes or not settings(model.config)) and not source.overlays and not source.from_master
    loader = request.writing.loader
    already = bool(held) and not request.keep_plain and all(kind.name == dtype for kind in held.values())
    if to.quantiser and untouched and (dtype == "keep" or (already and to.quantiser.is_served(source, loader))):
        return Quantisation(model, held), True
    if to.quantiser and asked:
        return to.quantiser.quantise(with_like_cut_alike(source), dtype, request.keep_plain, loader), False
    plain = model._replace(config=registry.quantised_like(model.config, {}), side_files=model.side_files.unvouched())
    return Quantisation(plain, {}), False


def _started(source: Checkpoint, weight: Weight, dtype: str | None) -> Op:
    if isinstance(weight.start, str):
        return values(source, ".".join([*weight.name.split(".")[:2], weight.start]), dtype)
    return Constant(_copies(source, "embed", source.tensors["embed"])[0], float(weight.start or 0), "fp32")


def noted(source: Checkpoint, recipes: SharedRecipes, dtype: str) -> Checkpoint:
    """The source, saying which tensors the target gains or loses, and which escape a cast."""
    warnings = list(source.warnings)
    dropped = dict(source.dropped)
    if dtype != "keep":
        verbatim = [keyed for keyed in source.model.arch.keyed if keyed.verbatim]
        uncast = [keyed.key for keyed in verbatim if recipes[keyed.weights[0].name].op.dtype != dtype]
        if uncast:
            warnings.append(f"The cast left {some(uncast, 100)} in the stored type.")
    starts = {name: weight.start for name, weight in weights(source.model.arch).items() if weight.start is not None}
    gained = [name for name in starts if name in recipes and name not in source.tensors]
    lost = [name for name in starts if name in source.tensors and name not in recipes]
    if lost:
        dropped["tensors that the target's model does not have"] = lost
    unused = [name.removesuffix(ACTIVATION) for name in source.activation_scales if name not in recipes]
    if unused:
        dropped["activation scales, which go with the source's quantisation"] = unused
    # One that starts as a copy of another tensor only fills a place that its model never reads.
    gaps = _gaps_of_starts(
        [name for name in gained if isinstance(starts[name], float)],
        [name for name in lost if isinstance(starts[name], float)],
    )
    return dataclasses.replace(source, warnings=warnings, dropped=dropped, gaps=source.gaps + gaps)


def _gaps_of_starts(gained: list[str], lost: list[str]) -> list[Gap]:
    remedy = "Where those are MTP layers, --mtp drop avoids that."
    gaps = []
    if gained:
        sentence = (
            f"The source lacks {some(gained)}. The target would have untrained values there, and their layers would "
            f"compute something else. {remedy}"
        )
        gaps.append(Gap("untrained_tensors", sentence))
    if lost:
        sentence = (
            f"The target's model does not have {some(lost)}, and without them their layers would compute something "
            f"else. {remedy}"
        )
        gaps.append(Gap("lost_tensors", sentence))
    return gaps


def optimizer_state(source: Checkpoint) -> dict[str, Shape]:
    """Whatever state is kept."""
    return (
        {name: tensor.main.shape for name, tensor in source.tensors.items() if is_state(name)}
        if source.training
        else {}
    )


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
        return tensor.encoding.decode(copies, dtype)
    if tensor.dtype in INTEGERS and dtype not in INTEGERS:  # a trainer may narrow a table of int64
        dtype = "int64"
    return cast(copies[0], dtype)


def _copies(source: Checkpoint, name: str, tensor: LogicalTensor) -> list[Copy]:
    """An operation that gives each component as it is stored."""
    store = tensor.overlay or source.name
    components = zip(tensor.component_names(name), tensor.components, strict=True)
    return [Copy(Ref(store, stored_name), component.dtype) for stored_name, component in components]


def _with_dtype(model: Description, recipes: SharedRecipes, retyped: bool) -> Description:
    """Name the weights' type in the config, unless that is a carried one under which they load unchanged."""
    counted = recipes.counted(lambda name: "#" not in name)  # neither scales nor optimizer state
    dtype = main_dtype((recipe.op.dtype, count * math.prod(recipe.shape)) for recipe, count in counted)
    if not model.config or dtype is None:
        return model
    config = ModelConfig(model.config)
    if retyped or CONFIG not in model.side_files or config.would_round(dtype):
        return model._replace(config=config.with_dtype(dtype))
    return model
