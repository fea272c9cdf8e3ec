"""Megatron-LM's arguments that resume a saved optimizer, and what they cannot promise."""

from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import MEGATRON, Optimizer, State
from reshard.errors import InputError, some
from reshard.formats.megatron import builds
from reshard.formats.megatron.args import interleaved
from reshard.formats.megatron.optimizer import adopted, algorithms, frozen
from reshard.formats.megatron.optimizer.bucketing import bucketing_of
from reshard.formats.megatron.optimizer.built_model import likeliest_spec
from reshard.formats.megatron.optimizer.links import experts_apart, trains_experts_apart
from reshard.formats.megatron.optimizer.precision import precision_of
from reshard.formats.megatron.optimizer.resuming import WHOLE_MASTERS
from reshard.formats.megatron.optimizer.roles import DP_RESHARDABLE, FULLY_RESHARDABLE, NOT_DISTRIBUTED
from reshard.formats.megatron.rng import same_ranks, seeding_args
from reshard.gc import gc_paused
from reshard.layout import Layout

_ADD = "Add your run's own flags for the learning rate, schedule and batch size."
_CONVERT = "To keep it, convert the checkpoint with --to megatron and this layout."


def resuming_args(checkpoint: Checkpoint, layout: Layout) -> tuple[dict[str, Any], list[str]]:
    """The arguments for a job at this layout, and what its user should know."""
    state = checkpoint.optimizer
    fresh = {"no_load_optim": True, "no_load_rng": True}
    if state is None or state.trainer != MEGATRON:
        return fresh, []
    if state.stale:
        return fresh, [f"Megatron cannot load the optimizer state, so these flags leave it behind. {state.stale}"]
    saved, unread = _read(checkpoint, state)
    if reason := _why_left_behind(checkpoint, state, layout, saved, unread):
        return fresh, [reason]
    run = checkpoint.saved_run.args
    loads_rng = checkpoint.run_state.read_rng is not None and same_ranks(checkpoint.layout, layout)
    note = _promise(checkpoint, state, saved, unread)
    settings = algorithms.known_settings(checkpoint.saved_run)
    args = {algorithms.DISTRIBUTED: state.kind != NOT_DISTRIBUTED, "no_load_rng": not loads_rng}
    if loads_rng:
        args |= seeding_args(checkpoint.saved_run)
    args |= algorithms.as_flags(settings)
    of_optimizer, notes = _optimizer_args(checkpoint, state.kind)
    notes += algorithms.layout_notes(settings, layout)
    notes.append(note if loads_rng else f"{note} The RNG state starts afresh.")
    return args | of_optimizer | adopted.job_args(run) | interleaved.state_args(run), notes


def _read(checkpoint: Checkpoint, state: Optimizer) -> tuple[State | None, str]:
    """The state, or else why it cannot be read. Only it shows what the run had frozen."""
    try:
        with gc_paused():
            return state.read(checkpoint.stored), ""
    except InputError as error:
        return None, str(error)


def _why_left_behind(
    checkpoint: Checkpoint, state: Optimizer, layout: Layout, saved: State | None, unread: str
) -> str | None:
    """The warning for state that a job at this layout cannot load."""
    run = checkpoint.saved_run
    if layout != checkpoint.layout and not _is_movable(checkpoint, state, saved, layout):
        remedy = f"Nor can it be converted. {unread}" if unread else _CONVERT
        return (
            f"Megatron cannot load this {state.kind} state of {state.name} at {layout}, so these flags leave it "
            f"behind. {remedy}"
        )
    if state.kind != DP_RESHARDABLE and precision_of(run).keeps_remainders(checkpoint.main_dtype):
        return (
            f"Megatron cannot load the remainders that it saved as {state.kind}, so these flags leave the optimizer "
            "state behind. To keep it, convert the checkpoint with --to megatron."
        )
    if kinds := interleaved.recut(run.args, layout):
        return (
            f"Under {kinds[0].size}, Megatron loads optimizer state only at the {kinds[0].cut_by.upper()} that saved "
            "it, so these flags leave it behind."
        )
    return None


def _is_movable(checkpoint: Checkpoint, state: Optimizer, saved: State | None, layout: Layout) -> bool:
    """Whether Megatron itself loads the state at another layout: it is saved by name, for the same chain."""
    if checkpoint.format != "megatron" or state.kind not in (FULLY_RESHARDABLE, NOT_DISTRIBUTED):
        return False
    if saved is None:
        return state.experts_apart == experts_apart(checkpoint.model.arch, layout)
    return state.experts_apart == trains_experts_apart(checkpoint.model.arch, layout, saved.tensors)


def _promise(checkpoint: Checkpoint, state: Optimizer, saved: State | None, unread: str) -> str:
    """What the flags do for the run, and what is left to its script."""
    what = f"the optimizer ({state.name}, with {state.kind} state)"
    if saved is None:
        return f"reshard cannot tell whether these flags load {what}, so add all of your run's own. {unread}"
    params = builds.saved_params(checkpoint)
    args = {**checkpoint.saved_run.args, **saved.training.settings}
    needs = []
    if params.arch.vision:
        needs.append("build the vision tower")
    if weights := frozen.by_script(params, args, {**checkpoint.tensors, **saved.tensors}):
        needs.append(f"freeze {some(weights)}")
    if needs:
        return f"These flags alone do not load {what}. As the run's did, a script must {' and '.join(needs)}. {_ADD}"
    return f"These flags resume {what}. {_ADD}"


def _optimizer_args(checkpoint: Checkpoint, kind: str) -> tuple[dict[str, Any], list[str]]:
    """The arguments for an optimizer that holds its state as the run's did, and what its user should know."""
    run = checkpoint.saved_run
    precision = precision_of(run)
    args = precision.args()
    notes = []
    by_flags = precision._replace(allows_remainders=True)  # no flag turns them off
    if by_flags.keeps_remainders(checkpoint.main_dtype) and not precision.remainders:
        args = {}
        notes.append(WHOLE_MASTERS)
    if kind == DP_RESHARDABLE:
        args |= bucketing_of(run).flags()
    if kind == DP_RESHARDABLE and precision.aware:
        spec = likeliest_spec(run.args)
        args["transformer_impl"] = "transformer_engine" if spec.te else "local"
        if checkpoint.model.arch.moe_layers:
            args["moe_grouped_gemm"] = spec.te and spec.grouped
            args["no_moe_grouped_gemm"] = spec.te and not spec.grouped
    return args, notes
