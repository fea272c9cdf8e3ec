"""Megatron's names for the state of a parameter, and for the ways of saving it."""

import functools
from collections.abc import Mapping

from reshard.blocks.megatron import kinds
from reshard.formats.megatron.params import Param
from reshard.formats.stored import Stored
from reshard.formats.training import ROLES
from reshard.model import Shape

FULLY_RESHARDABLE, DP_RESHARDABLE = "fully_reshardable", "dp_reshardable"
RANK_BUFFERS, NOT_DISTRIBUTED = "distrib_optim.pt", "non-distributed"
SUFFIX = dict(zip(("param", "exp_avg", "exp_avg_sq"), ROLES, strict=True))
_BUFFERS = tuple(name for kind in kinds() for name in kind.BUFFERS)


def trained(name: str) -> bool:
    """For a logical name or Megatron's."""
    return not name.endswith(_BUFFERS)


def state_shapes(weights: Mapping[str, Stored]) -> dict[str, Shape]:
    return {name + role: tensor.shape for name, tensor in weights.items() if trained(name) for role in ROLES}


@functools.lru_cache(1024)
def in_role(param: Param, suffix: str) -> Param:
    return param.suffixed(suffix)
