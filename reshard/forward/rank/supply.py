"""How weights reach a model: a load at a time, looked at as they arrive, and rounded if noise is being measured."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch

from reshard.forward import configs
from reshard.forward.rank.ahead import Extent, Extents, ReadAhead
from reshard.forward.rank.loads import Kept, WeightLoad
from reshard.forward.rank.tensors import Tensor, oddity, round_like
from reshard.forward.records import Mismatch, OddTensor, Remarks, RunSpec
from reshard.forward.request import Side


class Intake:
    """What all of one runner's weights pass through, whichever part of the model they are for."""

    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        assert isinstance(side.store, ReadAhead)
        self.store = side.store
        self.device = device
        self.kept = Kept()
        self.remarks = Remarks([], [], [])
        self.is_target = side.is_target
        self._rounding = run.rounding
        self._export_adds_one = _export_adds_one(side)

    def flag(self, name: str, tensor: Tensor, layer: int | None, expert: int | None = None, first_row: int = 0) -> None:
        """Note a weight that has just arrived if its values are odd."""
        if self._rounding:  # the reference's own pass has seen it
            return
        if not tensor.is_floating_point():  # such as the multipliers of a hash, which are meant to be large
            return
        kind = oddity(tensor)
        is_unused_slab = kind == "zero" and first_row > 0  # of tokens that training never met
        if kind and not is_unused_slab:
            self.remarks.flags.append(OddTensor(name, kind, layer, expert))

    def problem(self, message: str, layer: int | None = None, expert: int | None = None) -> None:
        self.remarks.problems.append(Mismatch(layer, "load", expert, message))

    def round(self, name: str, tensor: Tensor) -> None:
        """When noise is being measured, have a weight lose what it would in the target."""
        if self._rounding and tensor.is_floating_point():
            plus_one = self._export_adds_one and name.endswith(("norm.weight", "norm_weight"))
            round_like(tensor, name, self._rounding, plus_one)


class Supply(ABC):
    """One model's weights, from one checkpoint."""

    def __init__(self, intake: Intake) -> None:
        self.intake = intake

    def extents(self, load: WeightLoad) -> Extents:
        """The bytes of a load, where they are worth fetching ahead."""
        return tuple(self._extents(load)) if self.intake.store.remote else ()

    def weights(self, load: WeightLoad) -> dict[str, Tensor]:
        """A load's tensors, by name."""
        intake = self.intake
        empties = self._empties(load)
        if kept := intake.kept.get(load):
            tensors = {name: tensor.to(empties[name].dtype) for name, tensor in kept.items()}
        else:
            tensors = {}
            for name, empty in empties.items():
                tensors[name] = torch.empty(empty.shape, dtype=empty.dtype, device=intake.device)
            with intake.store.serving(self.extents(load)):
                self._fill(load, tensors)
            intake.kept.offer(load, tensors)
        for name, tensor in tensors.items():
            intake.round(name, tensor)
        return tensors

    @abstractmethod
    def _empties(self, load: WeightLoad) -> dict[str, Tensor]:
        """By name, a tensor on the meta device with the shape and type of each weight of a load."""

    @abstractmethod
    def _extents(self, load: WeightLoad) -> Iterable[Extent]:
        """The bytes that `_fill` will read."""

    @abstractmethod
    def _fill(self, load: WeightLoad, tensors: dict[str, Tensor]) -> None:
        """Give the tensors their values, and have the intake `flag` each."""


def _export_adds_one(side: Side) -> bool:
    """Whether Megatron's norms are zero-centred and transformers' are not. An export adds one, and then rounds."""
    if not side.config or side.is_guessed or configs.model_type(side.config).zero_centred:
        return False
    return bool(side.megatron_args.get("layernorm_zero_centered_gamma"))
