"""Megatron's names for the state of a parameter, and for the ways of saving it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from reshard.blocks.megatron import kinds
from reshard.checkpoint.optimizer import KNOWN_ROLES, MASTER
from reshard.errors import InputError
from reshard.formats.megatron.params import Param, Params
from reshard.model import Arch
from reshard.vision import Vit

FULLY_RESHARDABLE = "fully_reshardable"
DP_RESHARDABLE = "dp_reshardable"
RANK_BUFFERS = "distrib_optim.pt"
NOT_DISTRIBUTED = "non-distributed"
# The distributed optimizer's name for each role, and the role of each name.
NAME = {role: role.removeprefix("#") for role in KNOWN_ROLES} | {MASTER: "param"}
SUFFIX = {name: role for role, name in NAME.items()}
PLAIN_MASTER = "fp32_param"  # any other optimizer's name for a master weight
_BUFFERS = tuple(name for kind in kinds() for name in kind.MODULES.buffers)


def is_buffer(name: str) -> bool:
    """Whether no optimizer ever sees the tensor of this logical name, or of Megatron's."""
    return name.endswith(_BUFFERS)


def trained_by(params: Params, args: Mapping[str, Any]) -> Callable[[str], bool]:
    """Whether a run with these arguments has state for a logical name, or for one of Megatron's."""
    frozen = {part for block in params.blocks for part in block.frozen(args)}
    return lambda name: not is_buffer(name) and not any(part in name for part in frozen)


def require_known_tower(arch: Arch) -> None:
    if isinstance(arch.vision, Vit) or not arch.layers:
        raise InputError("reshard does not know how Megatron holds the state of an InternViT, or of a tower alone.")


@functools.lru_cache(1024)
def in_role(param: Param, suffix: str) -> Param:
    return param.suffixed(suffix)
