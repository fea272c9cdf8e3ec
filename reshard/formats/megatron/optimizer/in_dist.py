"""Find the optimizer state of a torch_dist checkpoint. Nothing of it is fetched until it is asked for."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.optimizer import ADAM, MASTER, Optimizer, State, Training, require_algorithms, roles_of
from reshard.checkpoint.tensors import LogicalTensor, Stored
from reshard.containers import dcp, unpickle
from reshard.dtypes import SIZE
from reshard.errors import InputError, some
from reshard.formats.megatron import builds
from reshard.formats.megatron.optimizer import buckets
from reshard.formats.megatron.optimizer.masters import with_true_masters
from reshard.formats.megatron.optimizer.roles import (
    DP_RESHARDABLE,
    FULLY_RESHARDABLE,
    NOT_DISTRIBUTED,
    SUFFIX,
    in_role,
    trained_by,
)
from reshard.formats.megatron.optimizer.shares import StateGatherer
from reshard.formats.megatron.optimizer.state_dict import Pickled, chain, read_training
from reshard.formats.megatron.params import Params
from reshard.formats.megatron.torch_dist import keyed
from reshard.formats.megatron.torch_dist.chunks import Mapper
from reshard.formats.megatron.torch_dist.weight_shards import WeightShards
from reshard.model import Arch

_KEY = re.compile(r"(?:chained_\d+\.)?optimizer\.state\.(?P<role>param|fp32_param|exp_avg|exp_avg_sq)\.(?P<key>.+)")


def find(checkpoint: Checkpoint, state: dcp.Index, common: Pickled | None, saved_arch: Arch) -> Optimizer | None:
    """`state` is the optimizer's part of the index. `saved_arch` has the MTP layers, even if they are being dropped."""
    if not state.tensors and not state.objects:
        return None
    entries = chain(common.value.get("optimizer")) if common else []
    kind = _kind(state, entries)
    saved = _DistState(checkpoint, kind, state, common, saved_arch)
    return with_true_masters(checkpoint, Optimizer(kind, _size(state), len(entries) > 1, saved.read))


def _kind(state: dcp.Index, entries: list[Any]) -> str:
    stated = unpickle.fields(entries[0]).get("param_state_sharding_type") if entries else None
    if isinstance(stated, str):
        return stated
    if any(".distributed." in key for key in [*state.tensors, *state.objects]):
        return "unknown"
    return NOT_DISTRIBUTED


def _size(state: dcp.Index) -> int:
    """The bytes of its tensors, or of its objects if it has none. A key that is an alias of another counts once."""
    distinct = {tensor.chunks[0].blob: tensor for tensor in state.tensors.values() if tensor.chunks}
    size = sum(math.prod(tensor.shape) * SIZE[tensor.dtype] for tensor in distinct.values())
    return size or sum(blob.length for blob in state.objects.values())


@dataclass(frozen=True)
class _DistState:
    checkpoint: Checkpoint
    kind: str
    index: dcp.Index
    common: Pickled | None
    saved_arch: Arch

    def read(self, weights: Mapping[str, Stored]) -> State:
        store = self.checkpoint.store
        files = self.checkpoint.files
        common = self.common
        trained = trained_by(self._params(self.saved_arch), self.checkpoint.saved_run.args)
        weights = {name: tensor for name, tensor in weights.items() if trained(name)}
        if self.kind not in (DP_RESHARDABLE, FULLY_RESHARDABLE, NOT_DISTRIBUTED) or common is None:
            raise InputError(
                f"Its kind is {self.kind}, which reshard does not read. Resume in megatron-core 0.15, the last to load "
                "the older kinds, and save with --dist-ckpt-optim-fully-reshardable."
            )
        if self.kind == DP_RESHARDABLE:
            return self._buckets(weights, common, trained)
        entries = [Pickled(common.archive, entry) for entry in chain(common.value.get("optimizer"))]
        training = read_training(store, files, common, entries)
        params = self._params(self.checkpoint.model.arch)
        inventory = Inventory(store.url)
        _list_named(self.index.tensors, params, WeightShards(self.checkpoint.saved_run.args), inventory)
        return _read_named(inventory, params, weights, training)

    def _buckets(self, weights: Mapping[str, Stored], common: Pickled, trained: Callable[[str], bool]) -> State:
        store = self.checkpoint.store
        args = self.checkpoint.saved_run.args
        layout = self.checkpoint.layout
        if layout is None:
            raise InputError("Its buckets follow the layout of the job that saved them, which is not recorded.")
        entries = buckets.read_entries(store, self.index)
        training = read_training(store, self.checkpoint.files, common, entries.values())
        params = self._params(self.saved_arch)
        model = buckets.BuiltModel(
            params, layout, args["padded_vocab_size"], weights, buckets.likeliest_spec(args), trained
        )
        # If a tensor that no block knows is trained, the buckets do not fit.
        unknown = {tensor.key for tensor in self.checkpoint.model.arch.keyed}
        gatherer = StateGatherer({name: tensor for name, tensor in weights.items() if name not in unknown})
        buckets.gather(self.index.tensors, entries, model, gatherer)
        state = gatherer.state(training)
        require_algorithms(state.tensors, [ADAM])
        return state

    def _params(self, arch: Arch) -> Params:
        return Params(arch, builds.saved(self.checkpoint))


def _read_named(inventory: Inventory, params: Params, weights: Mapping[str, Stored], training: Training) -> State:
    """State that is stored under its parameters' keys, and in their shapes."""
    unknown = {tensor.key for tensor in params.arch.keyed}
    saved = set(inventory.names())
    # A tensor that no block knows may be a buffer, which has no state.
    buffers = {name for name in unknown if not roles_of(name, saved)}
    weights = {name: tensor for name, tensor in weights.items() if name not in buffers}
    # Without the distributed optimizer, a weight in fp32 is its own master.
    masters = {}
    for name, tensor in weights.items():
        if tensor.dtype == "fp32" and name + MASTER not in saved:
            masters[name + MASTER] = LogicalTensor((tensor,))
    shapes = {name + role: tensor.shape for name, tensor in weights.items() for role in ADAM.roles}
    shapes = {name: shape for name, shape in shapes.items() if name not in masters}
    if absent := [name for name in shapes if name not in saved]:
        raise InputError(f"It lacks {some(absent)}. Those parameters may have been frozen.")
    return State(inventory.tensors(shapes, "", str) | masters, [], training)


def _list_named(tensors: Mapping[str, dcp.Chunked], params: Params, shards: WeightShards, inventory: Inventory) -> None:
    mapper = Mapper(params, inventory, shards)
    unknown = {tensor.key for tensor in params.arch.keyed}
    for key, tensor in sorted(tensors.items()):
        match = _KEY.fullmatch(key)
        if not match:
            raise _no_state(key)
        weight_key = match["key"]
        suffix = SUFFIX.get(match["role"], MASTER)
        if weight_key.startswith("mtp.") and not params.arch.mtp_layers:
            continue
        if tensor.dtype != "fp32":
            raise InputError(f"{key!r} is {tensor.dtype}, and Megatron saves all such state in fp32.")
        if weight_key in unknown:
            keyed.add(inventory, weight_key + suffix, tensor)
        elif not mapper.add(weight_key, tensor, functools.partial(in_role, suffix=suffix), key):
            raise _no_state(key)


def _no_state(key: str) -> InputError:
    return InputError(f"It holds {key!r}, which is no part of Adam's state for this model.")
