"""What a job needs to resume a run: the entries beside fully_reshardable tensors, and Megatron-LM's arguments."""

import struct
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.inventory import STATE_DROPPED
from reshard.checkpoint.optimizer import Training
from reshard.containers import pickler
from reshard.formats.megatron.args import interleaved
from reshard.formats.megatron.optimizer.roles import FULLY_RESHARDABLE, NOT_DISTRIBUTED
from reshard.layout import Layout
from reshard.model import Arch

METADATA = {"distrib_optim_sharding_type": FULLY_RESHARDABLE}
_SCALE = "scale"


def experts_apart(arch: Arch, layout: Layout) -> bool:
    """Whether a job at this layout gives the experts an optimizer of their own."""
    return bool(arch.moe_layers) and (layout.ep > 1 or layout.etp != layout.tp)


def resumed_args(training: Training) -> dict[str, Any]:
    return {**training.samples, "no_save_optim": False, "use_distributed_optimizer": True}


def common_entries(training: Training, apart: bool) -> tuple[dict[str, Any], list[tuple[str, bytes]]]:
    """The entries of the common state, and the records of the archive that holds them."""
    scaler = training.scaler
    records = []
    if scaler and _SCALE in scaler:
        records.append((_SCALE, struct.pack("<f", scaler[_SCALE])))
        scaler = scaler | {_SCALE: pickler.tensor(_SCALE, "fp32", (1,))}

    def entry(experts: bool) -> dict[str, Any]:
        # A job looks up the groups that it has, and passes over the rest.
        groups = [group | {"is_expert_parallel": experts} for group in training.groups]
        saved = {"optimizer": {"param_groups": groups}, "param_state_sharding_type": FULLY_RESHARDABLE}
        return saved if scaler is None else saved | {"grad_scaler": scaler}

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
    if state is None:
        return fresh, []
    movable = checkpoint.format == "megatron" and state.kind in (FULLY_RESHARDABLE, NOT_DISTRIBUTED)
    if not unchanged and not (movable and state.experts_apart == experts_apart(checkpoint.model.arch, layout)):
        return fresh, [
            f"Megatron cannot load this {state.kind} optimizer state at {layout}, so these flags leave it behind. "
            "To keep it, convert the checkpoint with --to megatron and this layout."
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
    return args | interleaved.state_args(run), [note if rng else f"{note} The RNG state starts afresh."]
