"""A Megatron checkpoint's weights with an adapter merged into each rank's share as it is read."""

from typing import Any

import torch
from megatron.core import parallel_state as mpu

from reshard.forward import configs
from reshard.forward.adapters.changes import Change, fused_rows, held_by, misfit
from reshard.forward.adapters.read import read_adapter
from reshard.forward.rank.mcore.source import Complain, Source, Weight, spellings
from reshard.forward.rank.merge import merged
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import Run, Survey
from reshard.forward.request import Side


class AdaptedSource(Source):
    def __init__(self, base: Source, side: Side, run: Run) -> None:
        self._base = base
        self._side = side
        self._run = run
        self.precision = base.precision
        self._store, self._changes = read_adapter(side)

    def suits_engine(self) -> bool:
        return self._base.suits_engine()

    def survey(self, chunks: list[Any], wanted: list[Weight], survey: Survey) -> None:
        self._base.survey(chunks, wanted, survey)
        ours = {f"adapter:{name}" for weight in wanted for name in self._names(weight)}
        survey.unclaimed |= {f"adapter:{name}" for name in self._changes} - ours
        if survey.claimed:
            survey.claimed |= ours

    def fill(self, weight: Weight, out: Tensor, complain: Complain) -> None:
        names = self._names(weight)
        if not any(name in self._changes for name in names):
            self._base.fill(weight, out, complain)
            return
        share = torch.empty(out.shape)
        self._base.fill(weight, share, complain)
        routed = weight.expert is not None
        layout = self._run.layout
        ways = layout.etp if routed else layout.tp
        rank = mpu.get_expert_tensor_parallel_rank() if routed else mpu.get_tensor_model_parallel_rank()
        fused = fused_rows(len(names), len(share) * ways, self._side.megatron_args, ways)
        for name, part in zip(names, map(torch.from_numpy, fused), strict=True):
            if (change := self._changes.get(name)) is None:
                continue
            if len(names) == 1:
                theirs, column = _locate(name, change, tuple(share.shape), rank, ways)
                ours = torch.arange(len(theirs))
            elif change.shape == (shape := (len(part), *share.shape[1:])):
                theirs = torch.where(part // len(share) == rank)[0]
                column = 0
                ours = part[theirs] % len(share)
            else:
                raise misfit(name, change, list(shape))
            share[ours] = merged(self._store, change, share[ours], self._run, theirs, column).float()
        out.copy_(share)

    def _names(self, weight: Weight) -> list[str]:
        leaf = next(name for name in spellings(f".{weight.leaf}") if "layer_norm_" not in name)[1:]
        module, _, kind = leaf.rpartition(".")
        held = held_by(module, weight.layer, weight.expert, configs.is_classifier(self._side.config))
        return [f"{name}.{kind}" for name in held]


def _locate(name: str, change: Change, share: tuple[int, ...], rank: int, ways: int) -> tuple[Tensor, int]:
    """The rows of the whole weight that a rank's share has, and its first column."""
    (rows, *columns) = share
    whole = change.shape
    if whole == share:
        return torch.arange(rows), 0
    if whole == (rows * ways, *columns):
        return torch.arange(rows) + rank * rows, 0
    if columns and whole == (rows, columns[0] * ways):
        return torch.arange(rows), rank * columns[0]
    raise misfit(name, change, f"{list(share)} on each of {ways} ranks")
