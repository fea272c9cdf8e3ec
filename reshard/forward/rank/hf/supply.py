"""A transformers model's weights, in the loads that its steps hold, and where the checkpoint has each."""

import collections
import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.hf import lookups
from reshard.forward.rank.hf.loader import Parts, by_expert
from reshard.forward.rank.hf.model import HEAD
from reshard.forward.rank.hf.names import (
    expert_names,
    is_routed,
    is_stack,
    joined_names,
    layer_of,
    stack_names,
    stored_name,
)
from reshard.forward.rank.hf.views import Renamed
from reshard.forward.rank.hf.weights import WHOLE, TensorPart
from reshard.forward.rank.loads import WeightLoad
from reshard.forward.rank.runner import holding
from reshard.forward.rank.supply import Intake, Supply
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import RankSurvey


class _NeededTensor(NamedTuple):
    """A stored tensor that the model needs, for all or part of one of its own."""

    name: str | None  # None if the checkpoint has it under no name
    shape: tuple[int, ...]
    expert: int | None = None


class HfSupply(Supply):
    def __init__(self, intake: Intake, model: Any, named: Renamed, table: str) -> None:
        """`table` is the model's name for its embedding."""
        super().__init__(intake)
        self._model = model
        self._named = named
        self._table = table
        self._empty = dict(model.state_dict())
        self._by_layer: dict[int | None, list[str]] = collections.defaultdict(list)
        self._lookups = lookups.tables_in(model.model.layers)
        for name in self._empty:
            if name not in self._lookups:
                self._by_layer[layer_of(name)].append(name)

    def claim(self, survey: RankSurvey) -> None:
        """Strike what the model needs off the survey's unclaimed tensors, and note what is missing or misshapen."""
        for name in self._empty:
            for need in self._needs(name, survey.shape.experts):
                self._claim(name, need, survey)
        if self._lookups:
            survey.unexercised.append("the rows of the n-gram tables that the prompt does not look up")

    def places(self, layers: int) -> dict[str, Parts]:
        """The stored tensors that fill each of the model's, in so many layers and around them. None may be missing."""
        places = {}
        for name, empty in self._empty.items():
            if name.startswith("mtp.") or (layer_of(name) or 0) >= layers:
                continue
            needs = self._needs(name, experts=len(empty) if is_stack(name) else 0)
            places[name] = by_expert([(need.expert, self._named.origins[str(need.name)]) for need in needs])
        return places

    def holding(self, load: WeightLoad) -> contextlib.AbstractContextManager[None]:
        """The model with a load's tensors. An expert is a stack of one."""
        tensors = self.weights(load)
        if load.expert is not None:
            tensors = {name: tensor[None] if is_stack(name) else tensor for name, tensor in tensors.items()}
        return holding(self._model, tensors.items())

    def looking_up(self) -> contextlib.AbstractContextManager[None]:
        """The model with any tables inside its layers, which no other load holds."""
        return lookups.on_demand(self._lookups, self.weights)

    def embedding(self, rows: range) -> WeightLoad:
        return WeightLoad((self._table,), rows=rows)

    def head(self, rows: range) -> WeightLoad:
        return WeightLoad(self._outer("lm_head."), rows=rows)

    def ends(self) -> WeightLoad:
        """What lies between the last layer and the head."""
        others = ("mtp.", "lm_head.", self._table)
        return WeightLoad(tuple(name for name in self._by_layer[None] if not name.startswith(others)))

    def around_mtp(self, index: int) -> WeightLoad:
        return WeightLoad(self._outer(f"mtp.{index}."))

    def dense(self, layer: int) -> WeightLoad:
        return WeightLoad(tuple(name for name in self._by_layer[layer] if not is_routed(name)))

    def expert(self, layer: int, expert: int) -> WeightLoad:
        return WeightLoad(tuple(name for name in self._by_layer[layer] if is_routed(name)), expert=expert)

    def _outer(self, start: str) -> tuple[str, ...]:
        return tuple(name for name in self._by_layer[None] if name.startswith(start))

    def _needs(self, name: str, experts: int) -> list[_NeededTensor]:
        """The stored tensors that make one of the model's: itself, each expert's, or the parts that it joins."""
        shape = tuple(self._empty[name].shape)
        if whole := self._stored(name):
            return [_NeededTensor(whole, shape)]
        if not is_stack(name) or len(shape) != 3:
            return _stacked(joined_names(name, self._named.shapes), shape)
        if stacks := stack_names(name, self._named.shapes):  # the first expert stands for all
            return [need._replace(shape=(shape[0], *need.shape)) for need in _stacked(stacks, shape[1:], expert=0)]
        needs = []
        for expert in range(experts):
            needs += _stacked(expert_names(name, expert, self._named.shapes), shape[1:], expert)
        return needs

    def _claim(self, name: str, need: _NeededTensor, survey: RankSurvey) -> None:
        """Strike a stored tensor off the survey's unclaimed ones, and note it if it is missing or misshapen."""
        whose = "" if need.expert is None else f" of expert {need.expert}"
        if need.name is None:
            survey.add_problem(f"{name!r}{whose} is missing.", layer_of(name), need.expert)
            return
        origin = self._named.origins[need.name]
        survey.unclaimed.discard(origin)
        shape = self._named.shapes[need.name]
        if shape != need.shape:
            message = f"{origin!r}{whose} has the shape {list(shape)}, not {list(need.shape)}."
            survey.add_problem(message, layer_of(name), need.expert)

    def _stored(self, name: str) -> str | None:
        """The checkpoint's name for a tensor of the model. Where the tables are tied, either stands for both."""
        stored = stored_name(name, self._named.shapes)
        if stored is None and name in (self._table, HEAD) and self._model.config.tie_word_embeddings:
            return stored_name(self._table if name == HEAD else HEAD, self._named.shapes)
        return stored

    def _empties(self, load: WeightLoad) -> dict[str, Tensor]:
        empties = {name: self._empty[name] for name in load.names}
        if load.expert is not None:
            return {name: empty[0] if is_stack(name) else empty for name, empty in empties.items()}
        if rows := load.rows or load.picked:
            return {name: empty[: len(rows)] for name, empty in empties.items()}
        return empties

    def _parts(self, name: str, load: WeightLoad) -> list[tuple[str, TensorPart]]:
        """The stored tensors that make a load's part of one of the model's, top to bottom."""
        stored = self._named.shapes
        expert = load.expert if is_stack(name) else None
        whole = self._stored(name)
        if load.picked:
            names = [whole] if whole else joined_names(name, stored)
            return lookups.locate(load.picked, {piece: stored[piece][0] for piece in names})
        if whole:
            return [(whole, TensorPart(expert, load.rows))]
        if stacks := stack_names(name, stored):
            return [(stack, TensorPart(expert)) for stack in stacks]
        names = joined_names(name, stored) if expert is None else expert_names(name, expert, stored)
        return [(piece, WHOLE) for piece in names]

    def _extents(self, load: WeightLoad) -> Iterator[Extent]:
        for name in load.names:
            for stored, part in self._parts(name, load):
                yield from self._named.extents(stored, part)

    def _fill(self, load: WeightLoad, tensors: dict[str, Tensor]) -> None:
        for name, out in tensors.items():
            parts = self._parts(name, load)
            pieces = out.chunk(len(parts)) if len(parts) > 1 else [out]
            for (stored, part), piece in zip(parts, pieces, strict=True):
                self._named.read(stored, piece, part)
                first_row = part.rows.start if part.rows else 0
                self.intake.flag(self._named.origins[stored], piece, layer_of(name), load.expert, first_row)


def _stacked(parts: list[str], shape: tuple[int, ...], expert: int | None = None) -> list[_NeededTensor]:
    """Parts that make this shape, one above the other, as torch.chunk cuts it. With none, the tensor is missing."""
    if not parts:
        return [_NeededTensor(None, shape, expert)]
    longest = math.ceil(shape[0] / len(parts))
    needs = []
    for number, part in enumerate(parts):
        left = max(0, shape[0] - number * longest)
        needs.append(_NeededTensor(part, (min(longest, left), *shape[1:]), expert))
    return needs
