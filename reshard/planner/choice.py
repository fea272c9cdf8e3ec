"""Decide how the target stores each tensor: its type, its encoding, and so its recipe."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from reshard import gap_names
from reshard.checkpoint import padding_rows, precision
from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.checkpoint.optimizer import MASTER
from reshard.checkpoint.run_state import PADDING_ROWS
from reshard.checkpoint.side_files import CONFIG, OTHER_QUANTISATION
from reshard.checkpoint.tensors import ACTIVATION, LogicalTensor
from reshard.config import ModelConfig
from reshard.dtypes import PLAIN_FLOATS, main_dtype
from reshard.edits.renumbering import with_like_cut_alike
from reshard.encodings import registry
from reshard.encodings.base import Encoding, settings
from reshard.encodings.remainder import NARROW, Remainder
from reshard.engines import Misload
from reshard.errors import InputError, some
from reshard.formats.format import Format, Quantisation
from reshard.formats.registry import formats_with
from reshard.gaps import Gap
from reshard.model import Shape, Weight, fused_with, module_of, weights
from reshard.ops.base import Copy, Ref
from reshard.planner.recipes import (
    Recipe,
    Recipes,
    SharedRecipe,
    SharedRecipes,
    as_stored,
    encoded,
    optimizer_state,
    started,
    values,
)
from reshard.planner.request import Request


class Choice(NamedTuple):
    recipes: SharedRecipes
    encodings: dict[str, Encoding]  # of each tensor that is not stored plainly
    model: Description  # with a config that tells the truth about them
    warnings: Sequence[str]
    misloads: Sequence[Misload]


def choose(source: Checkpoint, request: Request, to: Format) -> Choice:
    quantisation, untouched = _quantisation(source, request, to)
    chooser = _RecipeChooser(source, request, to, quantisation, untouched)
    model = quantisation.model
    for weight in weights(model.arch).values():
        chooser.add(weight)
    recipes = chooser.recipes
    if untouched:
        for name in source.activation_scales:
            recipes.add(as_stored(source, name))
    recipes.add({name: Recipe(op, shape) for name, (op, shape) in quantisation.literals.items()})
    _add_state(source, to, chooser)
    for name, shape in padding_rows.kept_shapes(source).items():
        table = recipes[name.removesuffix(PADDING_ROWS)]
        recipes.add(encoded(source, name, shape, None, table.op.dtype))
    retyped = bool(chooser.cast or source.from_master or quantisation.dtypes)
    if retyped or source.format != to.name or CONFIG not in model.side_files:
        model = _with_dtype(model, recipes, retyped)
    return Choice(recipes, chooser.encodings, model, quantisation.warnings, quantisation.misloads)


class _RecipeChooser:
    """Makes the recipes of a model's weights. Those that are alike but for their modules share one."""

    def __init__(
        self, source: Checkpoint, request: Request, to: Format, quantisation: Quantisation, untouched: bool
    ) -> None:
        self.recipes = SharedRecipes()
        self.cast = request.dtype if request.dtype in PLAIN_FLOATS else source.dtype
        self.encodings = dict(quantisation.encodings)
        self._source = source
        self._arch = quantisation.model.arch
        self._holds_all = to.holds_all
        self._untouched = untouched
        # For each likeness, the recipe of each component by what follows the module in its name.
        self._by_likeness: dict[object, list[tuple[str, SharedRecipe]]] = {}
        # The types of the tensors that do not take the cast's.
        self._dtypes = dict.fromkeys(precision.kept_in_fp32(source, self.cast, self._uncast_dtype), "fp32")
        self._dtypes.update(quantisation.dtypes)
        for name, imposed in to.encodings(quantisation.model, request.writing).items():
            encoding, dtype = precision.stored_in(
                registry.named(imposed), source, name, self.cast, self._uncast_dtype(name)
            )
            self.encodings[name] = encoding
            self._dtypes[name] = dtype

    def add(self, weight: Weight) -> None:
        name = weight.name
        if weight.shares and self._holds_all:
            return
        if weight.start is not None:  # only some formats hold it
            if not self._holds_all:
                return
            if name not in self._source.tensors:
                self.recipes.add({name: Recipe(started(self._source, weight, self.cast), weight.shape)})
                return
        module = module_of(name)
        self._share(module, self._likeness(weight, module), functools.partial(self._made, weight))

    def add_state(self, name: str, shape: Shape, encoding: Encoding | None, dtype: str | None) -> None:
        module = module_of(name)
        likeness = (name[len(module) :], shape, id(encoding), dtype, _storage(self._source.tensors[name]))
        self._share(module, likeness, functools.partial(encoded, self._source, name, shape, encoding, dtype))

    def _share(self, module: str, likeness: object, make: Callable[[], Recipes]) -> None:
        """Let a module's tensor follow the recipes of one that is like it, or else make them."""
        known = self._by_likeness.get(likeness)
        if known is not None:
            for leaf, shared in known:
                self.recipes.shared[module + leaf] = shared
            return
        added = self.recipes.add(make())
        if not self._source.from_master and _stay_within(added.values(), module):
            self._by_likeness[likeness] = [(stored.removeprefix(module), shared) for stored, shared in added.items()]

    def _uncast_dtype(self, name: str) -> str:
        return values(self._source, name, None).dtype

    def _likeness(self, weight: Weight, module: str) -> object:
        """All that a weight's recipe depends on, but for its module."""
        name = weight.name
        tensors = self._source.tensors
        encoding = self.encodings.get(name)
        traits = weight[1:]  # all but its name
        likeness = [name[len(module) :], traits, id(encoding), self._dtypes.get(name), _storage(tensors[name])]
        if encoding and weight.fused and not self._untouched:  # its scale may depend on theirs
            likeness += [_storage(tensors[other]) for other in fused_with(self._arch, name)]
        return tuple(likeness)

    def _made(self, weight: Weight) -> Recipes:
        name = weight.name
        source = self._source
        tensor = source.tensors[name]
        encoding = self.encodings.get(name)
        keeps_codes = tensor.is_quantised and encoding == tensor.encoding and not source.from_master
        if (weight.verbatim or keeps_codes) and not tensor.updates:
            return as_stored(source, name)
        dtype = self._dtypes.get(name)
        if dtype is None and not (weight.integer or weight.verbatim):
            dtype = self.cast
        return encoded(source, name, weight.shape, encoding, dtype)


def _add_state(source: Checkpoint, to: Format, chooser: _RecipeChooser) -> None:
    """Add the recipes of the optimizer's state, which --dtype never casts."""
    shapes = optimizer_state(source)
    keeps_remainders = _keeps_remainders(source, to, chooser.recipes, shapes)
    for name, shape in shapes.items():
        if name.endswith(MASTER) and not to.holds_masters:
            continue
        encoding = chooser.encodings.get(name.removesuffix(MASTER))
        dtype = "fp32" if to.holds_masters else None
        saved = source.tensors[name].encoding
        if keeps_remainders and isinstance(saved, Remainder):
            encoding = saved
            dtype = NARROW
            chooser.encodings[name] = saved
        chooser.add_state(name, shape, encoding, dtype)


def _keeps_remainders(source: Checkpoint, to: Format, recipes: SharedRecipes, state: Iterable[str]) -> bool:
    """Remainders go on for the trainer that saved them, beside the very weights that they complete."""
    if not source.optimizer or source.optimizer.trainer != to.title:
        return False
    trained = (name.removesuffix(MASTER) for name in state if name.endswith(MASTER))
    return all(type(recipes.shared[name].recipe.op) is Copy for name in trained if name in recipes)


def _storage(tensor: LogicalTensor) -> tuple[object, ...]:
    """All that a recipe takes from a tensor's record."""
    traits: list[object] = [id(tensor.encoding), tensor.overlay]
    for component in tensor.components:
        traits.append(component.dtype)
    for formula, operands in tensor.updates:
        traits.append((formula, *[(operand.suffix, _storage(operand.tensor)) for operand in operands]))
    return tuple(traits)


def _stay_within(recipes: Iterable[SharedRecipe], module: str) -> bool:
    """Whether they read only this module's tensors, so that another module can follow them."""
    refs = [ref for shared in recipes for ref in shared.recipe.op.within(Ref)]
    return all(ref.tensor.startswith(module) for ref in refs)


def _quantisation(source: Checkpoint, request: Request, to: Format) -> tuple[Quantisation, bool]:
    """The target's quantisation, and whether that is the source's own, untouched."""
    dtype = request.dtype
    model = source.model
    quantises = dtype in (*registry.WRITABLE, registry.LIKE)
    if request.keep_plain and not quantises:
        raise InputError(f"--keep-plain is for a --dtype that quantises, and that is {dtype}. Leave it out.")
    if quantises and not to.quantiser:
        titles, flags = formats_with(lambda format: format.quantiser)
        raise InputError(f"--dtype {dtype} is only for a {titles} target. Use {flags}, or another --dtype.")
    if _keeps_quantisation(source, request, to):
        return Quantisation(model, source.quantised), True
    if to.quantiser and quantises:
        source = with_like_cut_alike(source)
        return to.quantiser.quantise(source, dtype, request.keep_plain, request.writing.loader), False
    plain = model._replace(config=registry.quantised_like(model.config, {}), side_files=model.side_files.unvouched())
    return Quantisation(plain, {}), False


def _keeps_quantisation(source: Checkpoint, request: Request, to: Format) -> bool:
    """Whether the target holds the source's quantisation as it is, or its lack of one."""
    if not to.quantiser or source.overlays or source.from_master:
        return False
    quantised = source.quantised
    if not quantised and not source.model.dtypes and settings(source.model.config):
        return False  # a config from --like can describe a quantised release over plain weights
    if request.dtype == "keep":
        return True
    if not quantised or request.keep_plain or any(kind.name != request.dtype for kind in quantised.values()):
        return False
    return to.quantiser.is_served(source, request.writing.loader)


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


def noted(source: Checkpoint, choice: Choice, dtype: str) -> Checkpoint:
    """The source, saying which tensors and files the target gains or loses, and which tensors escape a cast."""
    recipes = choice.recipes
    model = choice.model
    dropped = dict(source.dropped)
    # A change of type leaves more side files behind than opening the source did.
    left = model.side_files.left(model.config)
    if OTHER_QUANTISATION in left:
        dropped[OTHER_QUANTISATION] = left[OTHER_QUANTISATION]
    starts = {name: weight.start for name, weight in weights(source.model.arch).items() if weight.start is not None}
    gained = [name for name in starts if name in recipes and name not in source.tensors]
    lost = [name for name in starts if name in source.tensors and name not in recipes]
    unshared = _left_for_shared(source, recipes)
    if lost or unshared:
        dropped["tensors that the target's model does not have"] = lost + unshared
    unused = [name.removesuffix(ACTIVATION) for name in source.activation_scales if name not in recipes]
    if unused:
        dropped["activation scales, which go with the source's quantisation"] = unused
    # One that starts as a copy of another tensor only fills a place that its model never reads.
    gaps = _gaps_of_starts(
        [name for name in gained if isinstance(starts[name], float)],
        [name for name in lost if isinstance(starts[name], float)] + unshared,
    )
    return dataclasses.replace(
        source,
        warnings=source.warnings + _uncast_warnings(source, recipes, dtype),
        dropped=dropped,
        gaps=source.gaps + gaps,
    )


def _left_for_shared(source: Checkpoint, recipes: SharedRecipes) -> list[str]:
    """The tensors that the source stores by themselves, and for which the target uses another."""
    shared = [name for name, weight in weights(source.model.arch).items() if weight.shares and name not in recipes]
    stored = source.tensors.keys() - source.aliases if shared else ()
    return [name for name in shared if name in stored]


def _uncast_warnings(source: Checkpoint, recipes: SharedRecipes, dtype: str) -> list[str]:
    if dtype == "keep":
        return []
    verbatim = [keyed for keyed in source.model.arch.keyed if keyed.verbatim]
    uncast = [keyed.key for keyed in verbatim if recipes[keyed.weights[0].name].op.dtype != dtype]
    if not uncast:
        return []
    return [f"The cast left {some(uncast, 100)} in the stored type."]


def _gaps_of_starts(gained: list[str], lost: list[str]) -> list[Gap]:
    remedy = "Where those are MTP layers, --mtp drop avoids that."
    gaps = []
    if gained:
        sentence = (
            f"The source lacks {some(gained)}. The target would have untrained values there, and their layers would "
            f"compute something else. {remedy}"
        )
        gaps.append(Gap(gap_names.UNTRAINED_TENSORS, sentence))
    if lost:
        sentence = (
            f"The target's model does not have {some(lost)}, and without them their layers would compute something "
            f"else. {remedy}"
        )
        gaps.append(Gap(gap_names.LOST_TENSORS, sentence))
    return gaps
