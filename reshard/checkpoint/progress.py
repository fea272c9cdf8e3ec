"""What any trainer's run has reached, and the settings of Adam that another trainer can go on with."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.optimizer import Training
from reshard.errors import InputError

SAMPLES = "consumed_train_samples"
# Settings of a group under which the same moments give another update, and the value that plain Adam has.
_PLAIN = {"amsgrad": False, "maximize": False, "bias_correction": True}
_OF_LAMB = "max_coeff"  # in the groups of DeepSpeed's, whose state has Adam's names


class RunProgress(NamedTuple):
    step: int  # Adam's own count, which leaves out skipped steps
    samples: int | None  # where the trainer counts them
    lr: float  # at this step
    peak_lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float  # of the parameters that have any


def progress_of(training: Training) -> RunProgress:
    """Where the groups differ in their rates or decays, this has those of the group that decays most."""
    if not training.groups:
        raise InputError("It has no parameter groups.")
    each = [_of_group(group, training.samples.get(SAMPLES)) for group in training.groups]
    for field in ("step", "betas", "eps"):
        values = sorted({getattr(progress, field) for progress in each})
        if len(values) > 1:
            raise InputError(f"Its parameter groups differ in their {field}, {values}, and another trainer takes one.")
    return max(each, key=lambda progress: progress.weight_decay)


def shared_by_trainers(training: Training) -> dict[str, Any]:
    """What is equal before and after a crossing. Not every trainer counts samples, and the peak rate can be chosen."""
    progress = progress_of(training)._asdict()
    return {field: value for field, value in progress.items() if field not in ("samples", "peak_lr")}


def _of_group(group: Mapping[str, Any], samples: int | None) -> RunProgress:
    for name, plain in _PLAIN.items():
        if bool(group.get(name, plain)) != plain:
            raise InputError(f"Its optimizer has {name}={group[name]!r}, so it is not plain Adam.")
    if _OF_LAMB in group:
        raise InputError("Its optimizer is LAMB, and not plain Adam.")
    betas = group.get("betas")
    if not isinstance(betas, list | tuple) or len(betas) != 2:
        raise InputError(f"A parameter group has the betas {betas!r}, where Adam has two.")
    lr = _number(group.get("lr"), "lr")
    peak_lr = group.get("max_lr", group.get("initial_lr", lr))  # Megatron's name, and that of torch's schedulers
    return RunProgress(
        step=int(_number(group.get("step"), "step")),
        samples=samples,
        lr=lr,
        peak_lr=_number(peak_lr, "peak rate"),
        betas=(_number(betas[0], "first beta"), _number(betas[1], "second beta")),
        eps=_number(group.get("eps"), "eps"),
        weight_decay=_number(group.get("weight_decay", 0), "weight_decay"),
    )


def _number(value: Any, name: str) -> float:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise InputError(f"A parameter group's {name} is {value!r}, where a number belongs.")
    return float(value)
