"""Read state that is stored under its parameters' keys, and in their shapes."""

import functools
import re
from collections.abc import Mapping

from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.optimizer import MASTER, roles_by_weight
from reshard.checkpoint.tensors import LogicalTensor, Stored
from reshard.containers import dcp
from reshard.errors import InputError, some
from reshard.formats.megatron.optimizer.roles import PLAIN_MASTER, SUFFIX, in_role
from reshard.formats.megatron.params import Params
from reshard.formats.megatron.torch_dist import keyed
from reshard.formats.megatron.torch_dist.chunks import Mapper, Placement
from reshard.formats.megatron.torch_dist.weight_shards import WeightShards
from reshard.formats.megatron.towers.tower import LANGUAGE, Tower
from reshard.model import Shape

KEY = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(?P<role>\w+)\.(?P<key>.+)")
_ROLES = SUFFIX | {PLAIN_MASTER: MASTER}


def read(
    tensors: Mapping[str, dcp.Chunked], params: Params, shards: WeightShards, weights: Mapping[str, Stored], where: str
) -> dict[str, LogicalTensor]:
    """The state of those weights that have any. The others were frozen, or are buffers that no block knows."""
    inventory = Inventory(where)
    _list(tensors, params, shards, inventory)
    shapes: dict[str, Shape] = {}
    own_masters = {}
    absent = []
    for name, roles in roles_by_weight(inventory.names()).items():
        if name not in weights:
            continue
        weight = weights[name]
        shapes.update((name + role, weight.shape) for role in sorted(roles))
        if MASTER in roles:
            continue
        if weight.dtype == "fp32":  # without the distributed optimizer, it is its own master
            own_masters[name + MASTER] = LogicalTensor((weight,))
        else:
            absent.append(name + MASTER)
    if absent:
        raise InputError(f"It lacks {some(absent)}, though it has the moments.")
    return inventory.tensors(shapes, "", str) | own_masters


def _list(tensors: Mapping[str, dcp.Chunked], params: Params, shards: WeightShards, inventory: Inventory) -> None:
    mapper = Mapper(params, inventory, shards)
    tower = Tower(params)
    unknown = {tensor.key for tensor in params.arch.keyed}
    for key, tensor in sorted(tensors.items()):
        match = KEY.fullmatch(key)
        if not match or match["role"] not in _ROLES:
            raise _no_state(key)
        role = _ROLES[match["role"]]
        weight_key = match["key"].removeprefix(LANGUAGE)
        if weight_key.startswith("mtp.") and not params.arch.mtp_layers:
            continue
        if tensor.dtype != "fp32":
            raise InputError(f"{key!r} is {tensor.dtype}, and Megatron saves all such state in fp32.")
        if weight_key in unknown:
            keyed.add(inventory, weight_key + role, tensor)
        elif known := tower.find(match["key"]):
            mapper.add_chunks(key, tensor, Placement(in_role(known.param, role), known.prefix, known.axes))
        elif not mapper.add(weight_key, tensor, functools.partial(in_role, suffix=role), key):
            raise _no_state(key)


def _no_state(key: str) -> InputError:
    return InputError(f"It holds {key!r}, which is no part of an optimizer's state for this model.")
