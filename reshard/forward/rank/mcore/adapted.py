"""A Megatron checkpoint's weights with an adapter merged into each rank's share as it is read."""

from typing import Any, NamedTuple

import torch

from reshard.forward import configs
from reshard.forward.adapters.changes import WeightChange, fused_rows, held_by, misfit
from reshard.forward.adapters.read import read_adapter
from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.mcore.source import Complain, Source, WantedWeight, spellings
from reshard.forward.rank.merge import merged
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import RankSurvey, RunSpec
from reshard.forward.request import Side


class _Overlap(NamedTuple):
    """The rows that a rank's share and one changed weight have in common, as each numbers them."""

    share_rows: Tensor
    weight_rows: Tensor
    first_column: int = 0  # of the weight's that the share has


class AdaptedSource(Source):
    def __init__(self, base: Source, side: Side, run: RunSpec) -> None:
        self._base = base
        self._side = side
        self._run = run
        self.precision = base.precision
        self._store, self._changes = read_adapter(side)

    def suits_engine(self) -> bool:
        return self._base.suits_engine()

    def survey(self, chunks: list[Any], wanted: list[WantedWeight], survey: RankSurvey) -> None:
        self._base.survey(chunks, wanted, survey)
        claimed = {f"adapter:{name}" for weight in wanted for name in self._names(weight)}
        survey.unclaimed |= {f"adapter:{name}" for name in self._changes} - claimed
        if survey.claimed:  # the base reports what it claims
            survey.claimed |= claimed

    def extents(self, weight: WantedWeight) -> list[Extent]:
        return self._base.extents(weight)

    def validate(self, wanted: list[WantedWeight]) -> str | None:
        return self._base.validate(wanted)

    def fill(self, weight: WantedWeight, out: Tensor, complain: Complain) -> None:
        names = self._names(weight)
        if not any(name in self._changes for name in names):
            self._base.fill(weight, out, complain)
            return
        share = torch.empty(out.shape, device=out.device)  # filling it may take a collective, which NCCL has only there
        self._base.fill(weight, share, complain)
        share = share.cpu()
        ways = weight.ways(self._run.layout)
        rank = weight.share()
        fused = fused_rows(len(names), len(share) * ways, self._side.sizes, ways)
        for name, fused_part in zip(names, map(torch.from_numpy, fused), strict=True):
            change = self._changes.get(name)
            if change is None:
                continue
            if len(names) == 1:
                overlap = _plain_overlap(name, change, tuple(share.shape), rank, ways)
            else:
                overlap = _fused_overlap(name, change, tuple(share.shape), rank, fused_part)
            base = share[overlap.share_rows]
            changed = merged(self._store, change, base, self._run, overlap.weight_rows, overlap.first_column)
            share[overlap.share_rows] = changed.float()
        out.copy_(share)

    def _names(self, weight: WantedWeight) -> list[str]:
        """The plain names of the weights that this one of Megatron's holds."""
        unfused = next(name for name in spellings(f".{weight.leaf}") if "layer_norm_" not in name)
        module, _, parameter = unfused.removeprefix(".").rpartition(".")
        modules = held_by(module, weight.layer, weight.expert, configs.is_classifier(self._side.config))
        return [f"{name}.{parameter}" for name in modules]


def _plain_overlap(name: str, change: WeightChange, share: tuple[int, ...], rank: int, ways: int) -> _Overlap:
    """Where a share lies in a weight that is not fused. The shapes tell along which axis it was cut."""
    rows, *columns = share
    every_row = torch.arange(rows)
    if change.shape == share:
        return _Overlap(every_row, every_row)
    if change.shape == (rows * ways, *columns):
        return _Overlap(every_row, every_row + rank * rows)
    if columns and change.shape == (rows, columns[0] * ways):
        return _Overlap(every_row, every_row, rank * columns[0])
    raise misfit(name, change, f"{list(share)} on each of {ways} ranks")


def _fused_overlap(name: str, change: WeightChange, share: tuple[int, ...], rank: int, fused_part: Tensor) -> _Overlap:
    """Where a share of a fused matrix meets the weight that has the rows `fused_part` of that matrix."""
    rows, *columns = share
    if change.shape != (len(fused_part), *columns):
        raise misfit(name, change, [len(fused_part), *columns])
    weight_rows = torch.where(fused_part // rows == rank)[0]
    return _Overlap(fused_part[weight_rows] % rows, weight_rows)
