"""What the cut towers share."""

import dataclasses
from typing import NamedTuple

from reshard.model import Shape
from reshard.sharding import Parallel, Param, plain

VIT = "vision_model."
QKV = "self_attention.linear_qkv.weight"


class Cut(NamedTuple):
    single: list[Param]  # under their whole keys
    per_layer: list[Param]
    layers: int
    logical: str  # the prefix of a layer's tensors, with {} for its number
    tp_sizes: dict[str, int]  # what TP must divide


class TowerParam(NamedTuple):
    param: Param
    prefix: str  # of its logical tensors, with a {} for a stacked axis
    axes: tuple[int, ...] = ()  # the stacked ones


def biased(name: str, tensor: str, shape: Shape, parallel: Parallel = "replicated", bias: bool = True) -> list[Param]:
    """A module's weight and its bias. `name` ends where "weight" or "bias" follows."""
    weight = plain(f"{name}weight", tensor, shape, parallel)
    if parallel != "replicated":
        weight = dataclasses.replace(weight, extra_state="always")
    elif name.endswith("norm."):
        weight = dataclasses.replace(weight, extra_state="te")
    if not bias:
        return [weight]
    bias_parallel: Parallel = "column" if parallel == "column" else "replicated"
    return [weight, plain(f"{name}bias", f"{tensor}.bias", shape[:1], bias_parallel)]
