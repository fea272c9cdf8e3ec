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
from reshard.checkpoint.side_files import OTHER_QUANTISATION
from reshard.checkpoint.target import Contents, OutArray, OutFile, Target, TensorType
from reshard.checkpoint.tensors import Replica
from reshard.dtypes import SIZE
from reshard.edits.adapter_alone import adapter_alone
from reshard.edits.fold import folded
from reshard.errors import InputError
from reshard.formats.format import Format
from reshard.gaps import Gap
from reshard.gc import gc_paused
from reshard.ops.base import Copy
from reshard.pieces import Box, covered, fills
from reshard.planner import measures
from reshard.planner import scans as probes
from reshard.planner.budget import LANES, MIB, Budget
from reshard.planner.recipes import Recipes, SharedRecipes, choose, noted
from reshard.planner.request import Request, with_optimizer
from reshard.planner.units import OUR_FAULT, Units
from reshard.text import count_text

MAX_VALUES = 5 * 10**13  # optimizer state included. Planning takes time in proportion
VERSION = 2  # raised whenever the same inputs would give other units or other bytes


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
            for path, _, _ in part.places:
                sizes[path] = sizes.get(path, 0) + part.size
        return sizes

    @functools.cached_property
    def parts(self) -> Counter[str]:
        """How many each file has that is written in parts."""
        return Counter(path for part in itertools.chain(*self.units.outlines) for path, _, n in part.places if n)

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
        budget = self.budget
        scratch = max(budget.reads // 2, *(pattern.recipe.op.scratch_bytes() for pattern in self.recipes.distinct))
        units = {tuple([part.size for part in unit]) for unit in self.units.outlines}
        lane = max(sum(sizes) + max(scratch, *sizes) for sizes in units)
        return budget.runtime + LANES * (lane + budget.reads)

    def costs(self, thorough: bool) -> Costs:
        with gc_paused():
            checks = probes.parts(self.source, (), self.replicas(thorough), self.budget)
            checks += probes.masters(self.source, self.budget)
            checks += probes.whole(self.measures(), self.budget, self.source)
            each = [*(batch.cost() for batch in checks), self.units.read_costs()]
        small = len(self.target.small_files) + len(self.target.entry_files) + 1  # and the manifest
        writes = len(self.sizes) + self.parts.total() + len(self.parts) + small  # a multipart file begins and ends
        read_bytes, requests = map(sum, zip(*each, strict=True))
        return Costs(read_bytes, self.write_bytes, len(self.target.files) + small, requests, writes)


def make_plan(source: Checkpoint, to: Format, request: Request, budget: Budget) -> Plan:
    writing = dataclasses.replace(request.writing, object_size=budget.outputs)
    if to.holds_adapter:
        source = adapter_alone(source)
    opened = source
    if not to.applies_factors:
        source = folded(source)
    source.model.require(to.name, request.dtype)
    with gc_paused():
        source = with_optimizer(source, to, request)
        chosen, encodings, model, warnings, misloads = choose(source, request, to)
        if sum(math.prod(recipe.shape) * count for recipe, count in chosen.counted()) > MAX_VALUES:
            raise InputError(f"The model has more than {count_text(MAX_VALUES)} values. Correct its config.json.")
        # A change of type leaves more side files behind than opening the source did.
        unfit = {
            rule: names for rule, names in model.side_files.left(model.config).items() if rule == OTHER_QUANTISATION
        }
        source = noted(dataclasses.replace(source, dropped=source.dropped | unfit), chosen, request.dtype)
        kinds = {id(pattern): TensorType(pattern.recipe.op.dtype, pattern.recipe.shape) for pattern in chosen.distinct}
        tensors = {name: kinds[id(pattern)] for name, pattern in chosen.patterns.items()}
        assert to.write
        target = to.write(
            Contents(model, tensors, source.iteration, source.saved_run, source.training, encodings), writing
        )
        target.warnings += warnings
        target.misloads += misloads
        _judge_loading(target, writing.loader)
        units = Units(target.files, chosen, source.sources(), budget)
        _check_cover(target.files, units.counted, tensors)
    plan = Plan(opened, source, to, request, model, chosen, target, units, budget)
    if (peak := plan.peak_worker_bytes) > budget.memory:
        raise InputError(
            f"This conversion needs {-(-peak // MIB)} MiB in a worker, and may use {budget.memory // MIB}. "
            f"Give --memory-per-worker {2 * -(-peak // MIB)}MiB, or write smaller files."
        )
    return plan


def _judge_loading(target: Target, loader: str | None) -> None:
    engines.require_loadable(target.misloads, loader)
    target.undecided = target.undecided or engines.undecided(target.misloads, loader)
    target.warnings += engines.warnings(target.misloads, loader)
    if loader:
        target.choices = {"loader": loader, **target.choices}


def _check_cover(files: list[OutFile], counted: list[OutArray], tensors: Mapping[str, TensorType]) -> None:
    seen: set[object] = set()
    for file in files:
        for _, extents in file.sections:
            if id(extents) in seen:
                continue
            seen.add(id(extents))
            for extent in extents:
                if type(extent) is OutArray and (alike := (id(extent.geometry), extent.size, extent.dtype)) not in seen:
                    seen.add(alike)
                    if not fills(extent.geometry, extent.size // SIZE[extent.dtype]):
                        raise InputError(f"An array of {file.path} would not be written exactly once. {OUR_FAULT}")
    boxes: defaultdict[str, list[Box]] = defaultdict(list)
    for array in counted:
        for piece in array.geometry:
            boxes[piece[0] and array.prefix + piece[0]].append(piece[1])
    for name, (_, shape) in tensors.items():
        if not covered(tuple(boxes[name]), shape) and 0 not in shape:
            raise InputError(f"The target would not hold each element of {name} exactly once. {OUR_FAULT}")
