"""How large a model is."""

import math

from reshard.dtypes import SIZE
from reshard.formats.checkpoint import Checkpoint, Description
from reshard.formats.hf.entries import entries
from reshard.model import weights


def count(model: Description) -> tuple[int, int, int]:
    """Parameters, tensors and values, as Estimate defines them."""
    parameters = tensors = values = 0
    known = weights(model.arch)
    for entry in entries(model.family, model.arch):
        size = entry.member_size * len(entry.members)
        parameters += 0 if entry.mtp or known[entry.members[0][0]].keeps_precision else size
        tensors, values = tensors + 1, values + size
    return parameters, tensors, values


def weight_bytes(checkpoint: Checkpoint) -> int:
    return sum(math.prod(tensor.shape) * SIZE[tensor.dtype] for tensor in checkpoint.tensors.values())


def dropped_counts(source: Checkpoint) -> dict[str, int]:
    return {rule: len(keys) for rule, keys in source.dropped.items()}
