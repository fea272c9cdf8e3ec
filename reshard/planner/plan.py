"""A whole conversion, decided and proved, and what it will cost."""

import dataclasses
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reshard import engines
from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.checkpoint.target import Contents, FileSection, OutArray, OutFile, Target, TensorType, WriteOptions
from reshard.checkpoint.tensors import Replica
from reshard.dtypes import SIZE
from reshard.edits.adapter_alone import adapter_alone
from reshard.edits.edits import Edit, applied
from reshard.edits.fold import folded
from reshard.errors import InputError
from reshard.formats.format import Format
from reshard.gaps import Gap
from reshard.gc import gc_paused
from reshard.ops.base import Copy
from reshard.pieces import Box, covered, fills
from reshard.planner import measures, scans
from reshard.planner.budget import LANES, MIB, MOST_WRITERS, Budget, Lanes
from reshard.planner.choice import Choice, choose, noted
from reshard.planner.recipes import Recipes, SharedRecipes
from reshard.planner.request import Request, with_optimizer
from reshard.planner.rest_of_run import with_rest_of_run
from reshard.planner.units import OUR_FAULT, Units
from reshard.text import count_text

MAX_VALUES = 5 * 10**13  # optimizer state included. Planning takes time in proportion
MAX_AXIS = 2**31 - 1  # rows or columns of a matrix
CRAMPED_SHARE = 0.02  # of a target's bytes. Past it, reading their source again costs more than a lane gives
VERSION = 3  # raised whenever the same inputs would give other units or other bytes


class Costs(NamedTuple):
    read_bytes: int
    write_bytes: int
    files: int
    read_requests: int
    write_requests: int


@dataclass
class Plan:
    opened: Checkpoint  # what is converted, with no factor folded and no optimizer state
    source: Checkpoint  # that, as the recipes read it
    format: Format
    request: Request
    model: Description  # as the target will describe itself
    recipes: SharedRecipes
    target: Target
    units: Units
    budget: Budget

    @property
    def gaps(self) -> list[Gap]:
        return list(dict.fromkeys([*self.source.all_gaps, *self.model.gaps, *self.target.gaps]))

    @property
    def warnings(self) -> list[str]:
        return self.source.warnings + self.target.warnings

    def paths(self) -> list[str]:
        return [file.path for file in self.target.files] + [*self.target.small_files, *self.target.entry_files]

    def multipart(self) -> dict[str, int]:
        """The size of each file that is written in parts."""
        return {path: self.sizes[path] for path in self.parts}

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The size of each file of weights."""
        sizes: dict[str, int] = {}
        for part in itertools.chain(*self.units.outlines):
            for place in part.places:
                sizes[place.path] = sizes.get(place.path, 0) + part.size
        return sizes

    @functools.cached_property
    def parts(self) -> Counter[str]:
        """The number of parts of each file that is written in parts."""
        paths = []
        for part in itertools.chain(*self.units.outlines):
            for place in part.places:
                if place.part:
                    paths.append(place.path)
        return Counter(paths)

    def changed(self) -> Recipes:
        """The tensors that are not copies."""
        return self.recipes.where(lambda op: not isinstance(op, Copy))

    def measures(self) -> Recipes:
        """What a pass before the move must measure."""
        return measures.wanted(self.recipes.where(measures.needs_any).values())

    def replicas(self, thorough: bool) -> list[Replica]:
        """The source's copies that are compared before anything is written."""
        return [replica for replica in self.source.replicas if thorough or replica.tied]

    @property
    def write_bytes(self) -> int:
        return sum(map(len, self.target.every_small_file().values())) + sum(self.sizes.values())

    @functools.cached_property
    def peak_worker_bytes(self) -> int:
        """The most that a worker holds, whatever the stores."""
        budget = self.budget
        lane = max(sum(sizes) + max(self._scratch, *sizes) for sizes in self._part_sizes)
        peak = budget.runtime + budget.lanes * (lane + budget.reads)
        for with_copies in (False, True):
            if shared := self._shared_lanes(with_copies):
                peak = max(peak, self._bytes_in(shared, with_copies))
        return peak

    def lanes(self, with_copies: bool) -> Lanes:
        """As many as a worker's memory holds. `with_copies` is whether a store's client copies what it carries."""
        return self._shared_lanes(with_copies) or Lanes.even(self.budget.lanes)

    def _shared_lanes(self, with_copies: bool) -> Lanes | None:
        for writers in range(MOST_WRITERS, LANES, -1):
            lanes = Lanes.shared(writers)
            if self._bytes_in(lanes, with_copies) <= self.budget.memory:
                return lanes
        return None

    def _bytes_in(self, lanes: Lanes, with_copies: bool) -> int:
        budget = self.budget
        reader = budget.reads + self._scratch
        writer = max(map(sum, self._part_sizes))
        if with_copies:
            reader += budget.reads
            writer += max(writer, budget.outputs)
        return budget.runtime + lanes.readers * reader + lanes.writers * writer

    @functools.cached_property
    def _scratch(self) -> int:
        """What the arithmetic on one batch needs."""
        return max(self.budget.reads // 2, *(shared.recipe.op.scratch_bytes() for shared in self.recipes.distinct))

    @functools.cached_property
    def _part_sizes(self) -> set[tuple[int, ...]]:
        """The sizes of the parts of each kind of unit."""
        return {tuple([part.size for part in unit]) for unit in self.units.outlines}

    def costs(self, thorough: bool) -> Costs:
        with gc_paused():
            checks = scans.parts(self.source, (), self.replicas(thorough), self.budget)
            checks += scans.masters(self.source, self.budget)
            checks += scans.remainders(self.source, self.budget)
            checks += scans.whole(self.measures(), self.budget, self.source)
            read_costs = [*(batch.cost() for batch in checks), self.units.read_costs()]
        small = len(self.target.small_files) + len(self.target.entry_files) + 1  # and the manifest
        writes = len(self.sizes) + self.parts.total() + len(self.parts) + small  # a multipart file begins and ends
        return Costs(
            read_bytes=sum(cost.bytes for cost in read_costs),
            write_bytes=self.write_bytes,
            files=len(self.target.files) + small,
            read_requests=sum(cost.requests for cost in read_costs),
            write_requests=writes,
        )


def make_plan(source: Checkpoint, to: Format, request: Request, budget: Budget) -> Plan:
    """Choose each tensor's recipe, lay the target out, and cut it into units that are proved to cover it."""
    with gc_paused():
        opened = adapter_alone(source) if to.holds_adapter else source
        opened.model.require(to.name, request.dtype)
        source = applied(opened, _edits_for(to, request))
        choice = choose(source, request, to)
        _require_plannable(choice.recipes)
        source = noted(source, choice, request.dtype)
        tensors = _tensor_types(choice.recipes)
        writing = dataclasses.replace(request.writing, parts=budget.part_limits)
        target = _laid_out(source, choice, tensors, to, writing)
        source, target = with_rest_of_run(source, target, to, writing)
        units = Units(target.files, choice.recipes, source.sources(), budget)
        if units.cramped and units.cramped > CRAMPED_SHARE * sum(map(len, units.counted)):
            budget = dataclasses.replace(budget, lanes=1)
            units = Units(target.files, choice.recipes, source.sources(), budget)
        _check_arrays_filled(target.files)
        _check_tensors_covered(units.counted, tensors)
    plan = Plan(opened, source, to, request, choice.model, choice.recipes, target, units, budget)
    if plan.peak_worker_bytes > budget.memory:
        needed = math.ceil(plan.peak_worker_bytes / MIB)
        raise InputError(
            f"This conversion needs {needed} MiB in a worker, and may use {budget.memory // MIB}. "
            f"Give --memory-per-worker {2 * needed}MiB, or write smaller files."
        )
    return plan


def _edits_for(to: Format, request: Request) -> list[Edit]:
    """The edits that follow from the target."""
    edits: list[Edit] = []
    if not to.applies_factors:
        edits.append(folded)
    edits.append(functools.partial(with_optimizer, to=to, request=request))
    return edits


def _require_plannable(recipes: SharedRecipes) -> None:
    if sum(math.prod(recipe.shape) * count for recipe, count in recipes.counted()) > MAX_VALUES:
        raise InputError(f"The model has more than {count_text(MAX_VALUES)} values. Correct its config.json.")
    for shared in recipes.distinct:
        shape = shared.recipe.shape
        if len(shape) > 1 and max(shape) > MAX_AXIS:
            raise InputError(
                f"The model has a tensor of the shape {list(shape)}, past the limit of {MAX_AXIS:,} rows or columns. "
                "Correct its config.json."
            )


def _tensor_types(recipes: SharedRecipes) -> dict[str, TensorType]:
    types = {id(shared): TensorType(shared.recipe.op.dtype, shared.recipe.shape) for shared in recipes.distinct}
    return {name: types[id(shared)] for name, shared in recipes.shared.items()}


def _laid_out(
    source: Checkpoint, choice: Choice, tensors: Mapping[str, TensorType], to: Format, writing: WriteOptions
) -> Target:
    assert to.write
    contents = Contents(
        choice.model,
        tensors,
        iteration=source.iteration,
        saved_run=source.saved_run,
        training=source.training,
        encodings=choice.encodings,
        rope_override=source.rope_override,
        rng=source.rng,
        as_saved=source.as_saved,
    )
    target = to.write(contents, writing)
    target.warnings += choice.warnings
    target.misloads += choice.misloads
    _judge_loading(target, writing.loader)
    return target


def _judge_loading(target: Target, loader: str | None) -> None:
    engines.require_loadable(target.misloads, loader)
    target.undecided = target.undecided or engines.undecided(target.misloads, loader)
    target.warnings += engines.warnings(target.misloads, loader)
    if loader:
        target.choices = {"loader": loader, **target.choices}


def _check_arrays_filled(files: list[OutFile]) -> None:
    """Prove that each array's pieces fill it exactly once. A shared section or geometry is proved once."""
    proved: set[object] = set()
    for file in files:
        for section in file.sections:
            if id(section.extents) not in proved:
                proved.add(id(section.extents))
                _check_section_filled(section, file.path, proved)


def _check_section_filled(section: FileSection, path: str, proved: set[object]) -> None:
    for extent in section.extents:
        if type(extent) is not OutArray:
            continue
        likeness = (id(extent.geometry), extent.size, extent.dtype)
        if likeness in proved:
            continue
        proved.add(likeness)
        if not fills(extent.geometry, extent.size // SIZE[extent.dtype]):
            raise InputError(f"An array of {path} would not be written exactly once. {OUR_FAULT}")


def _check_tensors_covered(counted: list[OutArray], tensors: Mapping[str, TensorType]) -> None:
    boxes: defaultdict[str, list[Box]] = defaultdict(list)
    for array in counted:
        for piece in array.geometry:
            boxes[array.name_of(piece)].append(piece.box)
    for name, (_, shape) in tensors.items():
        if not covered(tuple(boxes[name]), shape) and 0 not in shape:
            raise InputError(f"The target would not hold each element of {name} exactly once. {OUR_FAULT}")
