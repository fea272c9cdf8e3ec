"""Lay out a torch_dist checkpoint: its weights, any optimizer state, and the files that describe them."""

import json
from collections.abc import Iterable

from reshard.checkpoint.target import Contents, Target, WriteOptions
from reshard.containers import dcp, torchzip
from reshard.containers.megatron_state import COMMON
from reshard.formats.megatron import builds, minus_one, rng
from reshard.formats.megatron.common_state import TargetCommonState
from reshard.formats.megatron.optimizer import algorithms, frozen, resuming, to_buckets
from reshard.formats.megatron.optimizer.roles import in_role
from reshard.formats.megatron.optimizer.state_keys import StateKeys
from reshard.formats.megatron.params import Params
from reshard.formats.megatron.torch_dist.extra_states import STATE_FILE, ExtraStates
from reshard.formats.megatron.torch_dist.packer import Packer
from reshard.formats.megatron.torch_dist.read import MARKER
from reshard.formats.megatron.torch_dist.slots import Slot, Slots, is_stacked, key_scheme
from reshard.formats.megatron.towers.tower import Tower, language_prefix

_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def write(contents: Contents, writing: WriteOptions) -> Target:
    params = builds.to_write(contents.model, writing)
    spec = _layer_spec(params, writing)
    job = to_buckets.job_spec(contents, writing, params, te=spec != "local")
    common = TargetCommonState(contents, writing, params, "torch_dist", job.te, job.grouped)

    # Optimizer state goes in buckets if it has remainders, and otherwise under its parameters' keys.
    buckets = None
    state_keys = None
    if to_buckets.is_needed(contents):
        buckets = to_buckets.BucketWriter(contents, writing, params, job, common.vocab_rows)
        common.args |= buckets.saved_args()
    elif contents.training:
        state_keys = StateKeys(contents)
    if contents.training:
        common.args |= resuming.precision_args(contents, by_position=bool(buckets))

    slots = Slots(contents, params, writing.layout, common.vocab_rows)
    scheme = key_scheme(contents, writing)
    stacked = is_stacked(params, scheme)
    if state_keys:
        stacked = state_keys.stays_stacked(slots.every, stacked, is_free=scheme == "auto")

    packer = Packer(contents, writing, spec)
    extra_states = ExtraStates(packer.index.objects, params.arch, spec)
    _pack(params, slots.every(stacked), state_keys, packer, extra_states)
    small = {STATE_FILE: extra_states.file, COMMON: _common_file(contents, writing, params, common, stacked, buckets)}
    if buckets:
        small |= buckets.pack(packer.index, packer.shards, packer.limit)
    small |= rng.list_in(packer.index.objects, contents.rng, writing.layout)
    files = packer.shards.files()  # which lists the chunks in the index
    entry = {dcp.INDEX: dcp.index_bytes(packer.index), MARKER: json.dumps(_BACKENDS).encode()}

    target = common.target(files, small, entry)
    target.warnings += resuming.precision_notes(contents, by_position=bool(buckets))
    if contents.training:
        target.warnings += frozen.notes(params, common.args, contents.tensors)
        target.warnings += algorithms.layout_notes(contents.training.settings, writing.layout)
    target.undecided = builds.undecided(contents.model, writing)
    return target


def _pack(
    params: Params, slots: Iterable[Slot], state_keys: StateKeys | None, packer: Packer, extra_states: ExtraStates
) -> None:
    """Add every weight, each followed by any state that goes under its key."""
    for slot in slots:
        packer.add(slot)
        if state_keys:
            for role, prefix in state_keys.of(slot.logical + slot.param.strips[0].tensor).items():
                packer.add(slot._replace(prefix=prefix + slot.prefix, param=in_role(slot.param, role)))
        extra_states.add_of(slot)
    for tensor in params.arch.keyed:
        packer.add_keyed(tensor.key, tensor.key, tensor.shape)
        if state_keys:
            for role, prefix in state_keys.of(tensor.key).items():
                packer.add_keyed(prefix + tensor.key, tensor.key + role, tensor.shape)
        extra_states.add(tensor.states)
    if params.build.hybrid:
        extra_states.add([f"{language_prefix(params)}output_layer._extra_state/shard_0_1"])


def _layer_spec(params: Params, writing: WriteOptions) -> str:
    if params.needs_te and writing.layer_spec != "local":
        return "te"
    return writing.layer_spec or "both"


def _common_file(
    contents: Contents,
    writing: WriteOptions,
    params: Params,
    common: TargetCommonState,
    stacked: bool,
    buckets: to_buckets.BucketWriter | None,
) -> bytes:
    arch = contents.model.arch
    metadata: dict[str, object] = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
    # A tower of Megatron's own layers is always stacked, and would obey this too.
    if not stacked and len(arch.moe_layers) in (0, arch.layers) and not Tower(params).layers:
        metadata["non_homogeneous_layers"] = True  # Megatron-LM hands this to the model, which then asks per layer
    saved = common.state() | minus_one.record(contents.encodings) | {"content_metadata": metadata}
    if not contents.training:
        return torchzip.small_archive(saved)
    progress, records = resuming.common_entries(contents, contents.training, writing.layout, metadata)
    saved |= progress
    if buckets:
        saved |= buckets.common_entries(metadata)
    return torchzip.small_archive(saved, records)
