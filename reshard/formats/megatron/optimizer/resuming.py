"""What a job needs to resume a run: the entries beside fully_reshardable tensors, and Megatron-LM's arguments."""

import struct
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.inventory import STATE_DROPPED
from reshard.checkpoint.optimizer import MEGATRON, Training
from reshard.checkpoint.target import Contents
from reshard.containers import pickler
from reshard.encodings.remainder import WEIGHT
from reshard.formats.megatron.args import interleaved
from reshard.formats.megatron.optimizer import adopted
from reshard.formats.megatron.optimizer.bucketing import bucketing_of
from reshard.formats.megatron.optimizer.buckets import likeliest_spec
from reshard.formats.megatron.optimizer.precision import REMAINDERS, StatePrecision, precision_of
from reshard.formats.megatron.optimizer.roles import DP_RESHARDABLE, FULLY_RESHARDABLE, NOT_DISTRIBUTED
from reshard.layout import Layout
from reshard.model import Arch

METADATA = {"distrib_optim_sharding_type": FULLY_RESHARDABLE}
SCALER = "grad_scaler"
Records = list[tuple[str, bytes]]
_SCALE = "scale"
_WHOLE_MASTERS = (
    "The state has whole master weights, where Megatron-LM's precision-aware optimizer would ask for remainders. So "
    "resume without --use-precision-aware-optimizer, or with store_param_remainders off."
)


def experts_apart(arch: Arch, layout: Layout) -> bool:
    """Whether a job at this layout gives the experts an optimizer of their own."""
    return bool(arch.moe_layers) and (layout.ep > 1 or layout.etp != layout.tp)


def resumed_args(training: Training) -> dict[str, Any]:
    args = {**training.samples, "no_save_optim": False, "use_distributed_optimizer": True}
    return args | adopted.saved_args(training)


def precision_args(contents: Contents, by_position: bool) -> dict[str, Any]:
    """The target's record of how the run's optimizer holds its state. Only state `by_position` has remainders."""
    precision = precision_of(contents.saved_run)
    if by_position and not precision.remainders:  # the values showed what no setting did
        precision = StatePrecision(aware=True, narrow=precision.narrow)
    if precision.remainders and not by_position:
        return precision.args() | {REMAINDERS: False}
    return precision.args()


def precision_notes(contents: Contents, by_position: bool) -> list[str]:
    """What the user of a target should know about the job that loads it."""
    if by_position:
        return [
            "A job that keeps remainders loads only dp_reshardable state, so the target suits this one layout, with "
            "the buckets that `reshard args` gives. Its DP is free."
        ]
    if contents.training and precision_of(contents.saved_run).remainders and contents.main_dtype == WEIGHT:
        return [_WHOLE_MASTERS]
    return []


def optimizer_entry(training: Training, experts: bool) -> tuple[dict[str, Any], Records]:
    """The state dict of one optimizer, without its parameters' tensors, and the records of its archive."""
    # A job looks up the groups that it has, and passes over the rest.
    groups = [group | {"is_expert_parallel": experts} for group in training.groups]
    entry: dict[str, Any] = {"optimizer": {"param_groups": groups}}
    scaler = training.scaler
    records = []
    if scaler and _SCALE in scaler:
        records.append((_SCALE, struct.pack("<f", scaler[_SCALE])))
        scaler = scaler | {_SCALE: pickler.tensor(_SCALE, "fp32", (1,))}
    if scaler is not None:
        entry[SCALER] = scaler
    return entry, records


def common_entries(training: Training, apart: bool) -> tuple[dict[str, Any], Records]:
    """The entries of the common state, and the records of the archive that holds them."""
    _, records = optimizer_entry(training, experts=False)

    def entry(experts: bool) -> dict[str, Any]:
        saved, _ = optimizer_entry(training, experts)
        return saved | {"param_state_sharding_type": FULLY_RESHARDABLE}

    entries = {
        "optimizer": {0: entry(False), 1: entry(True)} if apart else entry(False),
        "opt_param_scheduler": training.scheduler,
        "num_floating_point_operations_so_far": training.operations,
    }
    return entries, records


def resuming_args(checkpoint: Checkpoint, layout: Layout) -> tuple[dict[str, Any], list[str]]:
    """The arguments for a job at this layout, and what its user should know."""
    state = checkpoint.optimizer
    unchanged = layout == checkpoint.layout
    fresh = {"no_load_optim": True, "no_load_rng": True}
    if state is None or state.trainer != MEGATRON:
        return fresh, []
    movable = checkpoint.format == "megatron" and state.kind in (FULLY_RESHARDABLE, NOT_DISTRIBUTED)
    if not unchanged and not (movable and state.experts_apart == experts_apart(checkpoint.model.arch, layout)):
        return fresh, [
            f"Megatron cannot load this {state.kind} optimizer state at {layout}, so these flags leave it behind. "
            "To keep it, convert the checkpoint with --to megatron and this layout."
        ]
    if state.kind != DP_RESHARDABLE and _keeps_remainders(checkpoint, precision_of(checkpoint.saved_run)):
        return fresh, [
            f"Megatron cannot load the remainders that it saved as {state.kind}, so these flags leave the optimizer "
            "state behind. To keep it, convert the checkpoint with --to megatron."
        ]
    run = checkpoint.saved_run.args
    if kinds := interleaved.recut(run, layout):
        return fresh, [
            f"Under {kinds[0].size}, Megatron loads optimizer state only at the {kinds[0].cut_by.upper()} that saved "
            "it, so these flags leave it behind."
        ]
    rng = unchanged and any(key.startswith("rng_state") for key in checkpoint.dropped.get(STATE_DROPPED, ()))
    note = "These flags resume the optimizer. Add your run's own for the learning rate, schedule and batch size."
    args = {"use_distributed_optimizer": state.kind != NOT_DISTRIBUTED, "no_load_rng": not rng}
    of_optimizer, notes = _optimizer_args(checkpoint, state.kind)
    notes.append(note if rng else f"{note} The RNG state starts afresh.")
    return args | of_optimizer | adopted.job_args(run) | interleaved.state_args(run), notes


def _optimizer_args(checkpoint: Checkpoint, kind: str) -> tuple[dict[str, Any], list[str]]:
    """The arguments for an optimizer that holds its state as the run's did, and what its user should know."""
    run = checkpoint.saved_run
    precision = precision_of(run)
    args = precision.args()
    notes = []
    if _keeps_remainders(checkpoint, precision._replace(allows_remainders=True)) and not precision.remainders:
        args = {}
        notes.append(_WHOLE_MASTERS)
    if kind == DP_RESHARDABLE:
        args |= bucketing_of(run).flags()
    if kind == DP_RESHARDABLE and precision.aware:
        spec = likeliest_spec(run.args)
        args["transformer_impl"] = "transformer_engine" if spec.te else "local"
        if checkpoint.model.arch.moe_layers:
            args["moe_grouped_gemm"] = spec.te and spec.grouped
            args["no_moe_grouped_gemm"] = spec.te and not spec.grouped
    return args, notes


def _keeps_remainders(checkpoint: Checkpoint, precision: StatePrecision) -> bool:
    return precision.remainders and checkpoint.main_dtype == WEIGHT
