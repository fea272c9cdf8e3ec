"""The Megatron-LM arguments that say how much of a saved run to resume."""

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.inventory import STATE_DROPPED
from reshard.formats.megatron.optimizer.roles import FULLY_RESHARDABLE, NOT_DISTRIBUTED
from reshard.formats.megatron.optimizer.write import experts_apart
from reshard.layout import Layout


def resuming_args(checkpoint: Checkpoint, layout: Layout) -> tuple[dict[str, bool], list[str]]:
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
    rng = unchanged and any(key.startswith("rng_state") for key in checkpoint.dropped.get(STATE_DROPPED, ()))
    note = "These flags resume the optimizer. Add your run's own for the learning rate, schedule and batch size."
    args = {"use_distributed_optimizer": state.kind != NOT_DISTRIBUTED, "no_load_rng": not rng}
    return args, [note if rng else f"{note} The RNG state starts afresh."]
