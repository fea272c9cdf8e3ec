"""Read torch_dist state that is stored under its parameters' keys, and in their shapes."""

import functools
import re
from collections.abc import Mapping

from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.optimizer import MASTER, State, Training
from reshard.checkpoint.tensors import LogicalTensor, Stored
from reshard.containers import dcp
from reshard.errors import InputError, some
from reshard.formats.megatron.optimizer.roles import SUFFIX, in_role, state_shapes
from reshard.formats.megatron.params import Params
from reshard.formats.megatron.torch_dist import keyed
from reshard.formats.megatron.torch_dist.chunks import Mapper

_KEY = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(param|fp32_param|exp_avg|exp_avg_sq)\.(.+)")


def read(
    tensors: Mapping[str, dcp.Chunked], params: Params, weights: Mapping[str, Stored], where: str, training: Training
) -> State:
    inventory = Inventory(where)
    mapper = Mapper(params, inventory)
    unknown = {one.key for one in params.arch.keyed}
    for key, tensor in sorted(tensors.items()):
        found = _KEY.fullmatch(key)
        if found and found[2].startswith("mtp.") and not params.arch.mtp_layers:
            continue
        if found and tensor.dtype != "fp32":
            raise InputError(f"{key!r} is {tensor.dtype}, as under a precision-aware optimizer, and not fp32.")
        if found and found[2] in unknown:
            keyed.add(inventory, found[2] + SUFFIX.get(found[1], MASTER), tensor)
            continue
        derive = functools.partial(in_role, suffix=SUFFIX.get(found[1], MASTER)) if found else None
        if not found or not mapper.add(found[2], tensor, derive, key):
            raise InputError(f"It holds {key!r}, which is no part of Adam's state for this model.")
    held = set(inventory.names())
    # One that no block knows may be a buffer.
    weights = {n: tensor for n, tensor in weights.items() if n not in unknown or n + SUFFIX["exp_avg"] in held}
    shapes = state_shapes(weights)
    # Without the distributed optimizer, a weight in fp32 is its own master.
    own = {
        name + MASTER: LogicalTensor((tensor,))
        for name, tensor in weights.items()
        if tensor.dtype == "fp32" and name + MASTER in shapes and name + MASTER not in held
    }
    if absent := [name for name in shapes if name not in held and name not in own]:
        raise InputError(f"It lacks {some(absent)}. Those parameters may have been frozen.")
    stored = inventory.tensors({name: shape for name, shape in shapes.items() if name not in own}, "", str)
    return State(stored | own, [], training)
