"""Record the type of the norms that were widened to be stored minus one, so that an export gives it back.

The record lies beside the args. A run that loads the checkpoint does not save it again.
"""

from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.tensors import LogicalTensor
from reshard.encodings.base import Encoding
from reshard.encodings.minus_one import MinusOne, minus_one

RECORDED = "reshard_minus_one_from"


def record(encodings: Mapping[str, Encoding]) -> dict[str, str]:
    """The entry for the common state. There is none unless all such norms had one type."""
    types = {encoding.original for encoding in encodings.values() if isinstance(encoding, MinusOne)}
    if len(types) != 1:
        return {}
    original = types.pop()
    return {RECORDED: original} if original else {}


def as_recorded(checkpoint: Checkpoint, common: Mapping[str, Any]) -> Mapping[str, LogicalTensor]:
    """The checkpoint's tensors, with the type that its common state records in their encodings."""
    original = common.get(RECORDED)
    if original not in ("bf16", "fp16"):
        return checkpoint.tensors
    tensors = dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        if isinstance(tensor.encoding, MinusOne) and tensor.dtype == "fp32":
            tensors[name] = tensor._replace(encoding=minus_one(original))
    return tensors
