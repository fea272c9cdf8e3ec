"""What a verl job holds besides its tensors: the optimizer's one group, the steps and the scheduler."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import State, Training
from reshard.checkpoint.progress import progress_of
from reshard.checkpoint.side_files import Carried
from reshard.checkpoint.target import WriteOptions
from reshard.formats.verl.flat import Wrapping
from reshard.formats.verl.folder import TITLE

SCHEDULER = "lr_scheduler"


@dataclass(frozen=True)
class VerlJob:
    """verl's part of a `Training`. Only the steps are progress: the rest says how the ranks held it."""

    steps: Mapping[str, int] = field(default_factory=dict)  # by key, where the parameters' differ
    version: int = field(default=2, compare=False)  # FSDP's
    original_parameters: bool = field(default=False, compare=False)  # FSDP1's use_orig_params
    wrappings: tuple[Wrapping, ...] = field(default=(), compare=False)  # those that FSDP1's shards fit
    has_extra: bool = field(default=True, compare=False)  # whether it saves its scheduler
    extra_files: Mapping[str, Carried] = field(default_factory=dict, compare=False)  # with each rank's RNG state
    unknown_extras: tuple[str, ...] = field(default=(), compare=False)  # the further keys in those


def training_of(group: dict[str, Any], steps: Mapping[str, int], scheduler: Any, **job: Any) -> Training:
    """A parameter that went without gradients for a while has a step of its own, and so a group of its own here."""
    distinct = sorted(set(steps.values()))
    groups = [group | {"step": step} for step in distinct]
    own = VerlJob(steps if len(distinct) > 1 else {}, **job)
    return Training(groups, None, scheduler, {}, 0, TITLE, own)


def adopt(source: Checkpoint, state: State, writing: WriteOptions) -> State:
    """Another trainer's state, as torch's AdamW and LambdaLR hold it. A load replaces the job's settings with these."""
    if not source.files:  # a config alone has no run, and its plan needs only the sizes
        return state._replace(training=training_of({}, {"": 0}, None))
    progress = progress_of(state.training)
    group = {
        "lr": progress.lr,
        "initial_lr": progress.peak_lr,
        "betas": progress.betas,
        "eps": progress.eps,
        "weight_decay": progress.weight_decay,
        "amsgrad": False,
        "maximize": False,
    }
    step = source.iteration
    scheduler = {
        "base_lrs": [progress.peak_lr],
        "last_epoch": step,
        "_step_count": step + 1,
        "_last_lr": [progress.lr],
        "lr_lambdas": [None],
    }
    return state._replace(training=training_of(group, {"": progress.step}, scheduler))
