"""A tower's weights in either Megatron format."""

import itertools
import re
from typing import Any

import torch
from megatron.core import parallel_state as mpu

from reshard.errors import some
from reshard.forward.rank.mcore.dist import DistSource
from reshard.forward.rank.mcore.rank_files import Seat
from reshard.forward.rank.mcore.rank_shards import StoredCopy
from reshard.forward.rank.mcore.ranks import RankSource
from reshard.forward.rank.mcore.source import Complain, Source, WantedWeight
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import RankSurvey
from reshard.forward.request import Side
from reshard.layout import Layout


def tower_source(side: Side, layout: Layout, language: Source | None) -> Source:
    """`language` is the language model's source, if there is one. What that has read is not read again."""
    if side.format == "megatron":
        return DistTowerSource(side, language)
    return RankTowerSource(side, layout, language)


class DistTowerSource(DistSource):
    def __init__(self, side: Side, beside: Source | None) -> None:
        super().__init__(side, beside)
        self._prefix = ""  # the tower's names are whole

    def _key_scheme(self) -> dict[str, Any]:
        numbered = any(re.match(r"(vision_model\.)?decoder\.layers\.0\.", key) for key in self._tensors)
        return super()._key_scheme() | {"singleton_local_shards": False, "non_homogeneous_layers": numbered}

    def _keys(self, key: str) -> list[str]:
        """A tower's norms are never fused, so each has one name."""
        return [key] if key in self._tensors else []


class RankTowerSource(RankSource):
    """The tower is in the files of the first stage."""

    def survey(self, chunks: list[Any], wanted: list[WantedWeight], survey: RankSurvey) -> None:
        for chunk in chunks:  # a later stage has none
            for seat in self._finder.seats:
                self._survey_file(seat, chunk, wanted, survey)

    def fill(self, weight: WantedWeight, out: Tensor, complain: Complain) -> None:
        shards = [copies for copies in self._shards[weight.name] if copies]
        axis = weight.sharding.axis
        if axis is None or self._as_saved:
            out.copy_(self._agreed(list(itertools.chain(*shards)), complain))
            return
        each = len(shards) // self._layout.tp  # a smaller TP divides the saved one
        first = each * mpu.get_tensor_model_parallel_rank()
        out.copy_(torch.cat([self._agreed(copies, complain) for copies in shards[first : first + each]], axis))

    def _survey_file(self, seat: Seat, tower: Any, wanted: list[WantedWeight], survey: RankSurvey) -> None:
        path = self._files.path(seat, 0)
        prefix = self._files.chunk(0)
        entries = self._files.entries(path)
        survey.unclaimed |= {f"{path}:{name}" for name, blob in entries.items() if blob and "_extra_state" not in name}
        if lacking := [prefix + name for name in tower.state_dict() if prefix + name not in entries]:
            survey.add_problem(self._files.lack(path, some(lacking)))
        for weight in wanted:
            if prefix + weight.name not in entries:
                continue
            blob = entries[prefix + weight.name]
            label = f"{path}:{prefix}{weight.name}"
            (shape,) = self._finder.stored_shapes(weight)
            survey.claimed.add(label)
            if blob is None or blob.shape != shape:
                survey.add_problem(f"{label!r} has the shape {list(blob.shape) if blob else None}, not {list(shape)}.")
                continue
            shards = self._shards.setdefault(weight.name, [[] for _ in range(self._saved.tp)])
            shards[seat.tp].append(StoredCopy(label, blob))
