"""A tower's weights in either Megatron format."""

import re
from typing import Any

import torch
from megatron.core import parallel_state as mpu

from reshard.errors import some
from reshard.forward.rank.mcore.dist import DistSource
from reshard.forward.rank.mcore.ranks import Part, RankSource
from reshard.forward.rank.mcore.source import Complain, Weight
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import Finding, Survey
from reshard.forward.request import Side


class DistTowerSource(DistSource):
    def __init__(self, side: Side) -> None:
        super().__init__(side)
        self._prefix = ""  # the tower's names are whole

    def _key_scheme(self) -> dict[str, Any]:
        numbered = any(re.match(r"(vision_model\.)?decoder\.layers\.0\.", key) for key in self._tensors)
        return super()._key_scheme() | {"singleton_local_shards": False, "non_homogeneous_layers": numbered}

    def _keys(self, key: str) -> list[str]:
        """A tower's norms are never fused, so each has one name."""
        return [key] if key in self._tensors else []


class RankTowerSource(RankSource):
    """The tower is in the files of the first stage."""

    def survey(self, chunks: list[Any], wanted: list[Weight], survey: Survey) -> None:
        ours = self._layout.tp
        theirs = self._saved.tp
        for seat in self._seats if chunks else ():
            path = self._path(seat, 0)
            prefix = "model0/" if self._saved.vpp > 1 else "model/"
            stored = self._open(path)
            survey.unclaimed |= {f"{path}:{name}" for name in stored if stored[name] and "_extra_state" not in name}
            faults = []
            if lacking := [prefix + name for name in chunks[0].state_dict() if prefix + name not in stored]:
                faults.append(f"{path} lacks {some(lacking)}." if path in self._files else f"{path} is missing.")
            for weight in wanted:
                if prefix + weight.name not in stored:
                    continue
                blob = stored[prefix + weight.name]
                label = f"{path}:{prefix}{weight.name}"
                shape = list(weight.empty.shape)
                if (axis := weight.sharding.axis) is not None:
                    shape[axis] = shape[axis] * ours // theirs
                survey.claimed.add(label)
                if blob is None or list(blob.shape) != shape:
                    faults.append(f"{label!r} has the shape {blob and list(blob.shape)}, not {shape}.")
                else:
                    self._parts.setdefault(weight.name, [[] for _ in range(theirs)])[seat.tp].append(Part(label, blob))
            survey.problems += [Finding(None, "load", None, fault) for fault in faults]

    def fill(self, weight: Weight, out: Tensor, complain: Complain) -> None:
        shards = [copies for copies in self._parts[weight.name] if copies]
        axis = weight.sharding.axis
        if axis is None or self._same:
            out.copy_(self._agreed([part for copies in shards for part in copies], complain))
            return
        each = len(shards) // self._layout.tp  # a smaller TP divides the saved one
        ours = shards[each * mpu.get_tensor_model_parallel_rank() :][:each]
        out.copy_(torch.cat([self._agreed(copies, complain) for copies in ours], axis))
