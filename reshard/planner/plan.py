"""A whole conversion, decided and proved, and what it will cost."""

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.formats.checkpoint import Checkpoint, Description
from reshard.formats.format import Format
from reshard.formats.side_files import OTHER_QUANTISATION
from reshard.formats.stored import Replica
from reshard.formats.target import Array, Contents, OutFile, Target, Tensor
from reshard.gc import gc_paused
from reshard.model import matrix
from reshard.ops.base import Copy
from reshard.pieces import PADDING, Box, fills, tiles
from reshard.planner import probes
from reshard.planner.budget import LANES, MIB, Budget
from reshard.planner.recipes import Recipes, choose, noted
from reshard.planner.request import Request, with_optimizer
from reshard.planner.units import Unit, make_units
from reshard.text import count_text

MAX_VALUES = 5 * 10**13  # optimizer state included. Planning takes time in proportion
VERSION = 1  # raised whenever the same inputs would give other units or other bytes
_OUR_FAULT = "This is a fault in reshard or in the family's definition, and nothing was written. Please report it."


class Costs(NamedTuple):
    read_bytes: int
    write_bytes: int
    files: int
    read_requests: int
    write_requests: int


@dataclass
class Plan:
    source: Checkpoint
    format: Format
    request: Request
    model: Description  # as the target will describe itself
    recipes: Recipes
    target: Target
    units: list[Unit]
    budget: Budget

    def paths(self) -> list[str]:
        return [file.path for file in self.target.files] + [*self.target.small_files, *self.target.entry_files]

    def multipart(self) -> dict[str, int]:
        """The size of each file that is written in parts."""
        return self.sizes(whole_too=False)

    def sizes(self, whole_too: bool = True) -> dict[str, int]:
        """The size of each file of weights."""
        sizes: dict[str, int] = {}
        for unit in self.units:
            for output in unit.outputs:
                for path, _, part in output.places:
                    if part or whole_too:
                        sizes[path] = sizes.get(path, 0) + output.size
        return sizes

    def changed(self) -> Recipes:
        """The tensors that are not copies."""
        return {name: recipe for name, recipe in self.recipes.items() if not isinstance(recipe.op, Copy)}

    def replicas(self, thorough: bool) -> list[Replica]:
        """The source's copies that are compared before anything is written."""
        return [replica for replica in self.source.replicas if thorough or replica.tied]

    @property
    def write_bytes(self) -> int:
        return sum(map(len, self.target.every_small_file().values())) + sum(unit.write_bytes for unit in self.units)

    @property
    def peak_worker_bytes(self) -> int:
        budget = self.budget
        scratch = max(budget.reads // 2, *(op.scratch_bytes() for op, _ in self.recipes.values()))
        lane = max(unit.size + max(scratch, *(output.size for output in unit.outputs)) for unit in self.units)
        return budget.runtime + LANES * (lane + budget.reads)

    def costs(self, thorough: bool) -> Costs:
        with gc_paused():
            checks = probes.parts(self.source, (), self.replicas(thorough), self.budget)
            checks += probes.masters(self.source, self.budget)
            each = [batch.cost() for batch in checks]
            each += (batch.cost() for unit in self.units for batch in unit.batches(self.budget))
        small = len(self.target.small_files) + len(self.target.entry_files) + 1  # and the manifest
        writes = sum(len(output.places) for unit in self.units for output in unit.outputs)
        writes += 2 * len(self.multipart()) + small
        read_bytes, requests = map(sum, zip(*each, strict=True))
        return Costs(read_bytes, self.write_bytes, len(self.target.files) + small, requests, writes)


def make_plan(source: Checkpoint, to: Format, request: Request, budget: Budget) -> Plan:
    writing = dataclasses.replace(request.writing, object_size=budget.outputs)
    source.model.require(to.name, request.dtype)
    with gc_paused():
        source = with_optimizer(source, to, request)
        chosen, encodings, model = choose(source, request, to)
        if sum(math.prod(shape) for _, shape in chosen.values()) > MAX_VALUES:
            raise InputError(f"The model has more than {count_text(MAX_VALUES)} values. Correct its config.json.")
        # A change of type leaves more side files behind than opening the source did.
        unfit = {
            rule: names for rule, names in model.side_files.left(model.config).items() if rule == OTHER_QUANTISATION
        }
        source = noted(dataclasses.replace(source, dropped=source.dropped | unfit), chosen, request.dtype)
        tensors = {name: Tensor(op.dtype, shape) for name, (op, shape) in chosen.items()}
        assert to.write
        target = to.write(
            Contents(model, tensors, source.iteration, source.settings, source.training, encodings), writing
        )
        units = make_units(target.files, chosen, source.stored(), budget)
        _check_cover(target.files, units, chosen)
    plan = Plan(source, to, request, model, chosen, target, units, budget)
    if (peak := plan.peak_worker_bytes) > budget.memory:
        raise InputError(
            f"This conversion needs {-(-peak // MIB)} MiB in a worker, and may use {budget.memory // MIB}. "
            f"Give --memory-per-worker {2 * -(-peak // MIB)}MiB, or write smaller files."
        )
    return plan


def _check_cover(files: list[OutFile], units: list[Unit], recipes: Recipes) -> None:
    seen: set[int] = set()
    for file in files:
        for section in file.sections:
            if id(section.blocks) not in seen:
                seen.add(id(section.blocks))
                for block in section.blocks:
                    if isinstance(block, Array) and not fills(block.pieces, block.size // SIZE[block.dtype]):
                        raise InputError(f"An array of {file.path} would not be written exactly once. {_OUR_FAULT}")
    boxes: defaultdict[str, list[Box]] = defaultdict(list)
    for unit in units:
        for output in unit.outputs:
            for fill in output.fills:
                for piece in fill.pieces if fill.counted else ():
                    boxes[piece.tensor].append(piece.box)
    boxes.pop(PADDING, None)
    for name, recipe in recipes.items():
        if not tiles(boxes[name], Box.whole(*matrix(recipe.shape))):
            raise InputError(f"The target would not hold each element of {name} exactly once. {_OUR_FAULT}")
