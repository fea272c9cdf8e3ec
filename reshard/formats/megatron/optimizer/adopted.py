"""Give Adam's state from another trainer the parameter groups and the scheduler that Megatron looks for."""

from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import MASTER, State, Training, split_role
from reshard.checkpoint.progress import SAMPLES, RunProgress, progress_of
from reshard.checkpoint.target import WriteOptions
from reshard.errors import InputError, some
from reshard.formats.megatron import builds
from reshard.formats.megatron.optimizer.roles import trained_by
from reshard.model import weights

# The trainer that the state came from: in the scheduler's state and in the args, until Megatron saves again.
CROSSED_FROM = "reshard_crossed_from"
_OVERRIDE = "override_opt_param_scheduler"
_OF_THE_OPTIMIZER = ("lr", "min_lr", "adam_beta1", "adam_beta2", "adam_eps", "weight_decay", _OVERRIDE)


def adopt(source: Checkpoint, state: State, writing: WriteOptions) -> State:
    """The state as a Megatron run would hold it, with a note of each part that is left behind."""
    progress = progress_of(state.training)
    trained = trained_by(builds.to_write(source.model, writing), {})
    wanted = [name for name, weight in weights(source.model.arch).items() if trained(name) and not weight.integer]
    if lacking := [name for name in wanted if name + MASTER not in state.tensors]:
        raise InputError(f"Megatron trains {some(lacking)}, for which it holds none. They may have been frozen.")
    tensors = {name: tensor for name, tensor in state.tensors.items() if trained(split_role(name)[0])}
    left = []
    if unused := sorted({split_role(name)[0] for name in state.tensors.keys() - tensors.keys()}):
        left.append(f"the moments of {some(unused)}, which Megatron does not train")
    if progress.samples is None:
        left.append(f"the count of samples, which --override-ckpt-iteration {source.iteration} sets at the first start")
    training = _training(progress, state.training.trainer, writing)
    return state._replace(tensors=tensors, training=training, own_settings=(*state.own_settings, *left))


def _training(progress: RunProgress, trainer: str, writing: WriteOptions) -> Training:
    rates = {"max_lr": progress.peak_lr if writing.lr is None else writing.lr, "min_lr": writing.min_lr or 0.0}
    if rates["min_lr"] > rates["max_lr"]:
        raise InputError(f"--min-lr is above the peak rate, which is {rates['max_lr']}.")
    samples = progress.samples or 0
    # The job's own schedule overrides these. Megatron reads them all the same.
    schedule = {"lr_warmup_steps": 0, "lr_decay_steps": samples, "lr_decay_style": "constant", "num_steps": samples}
    scheduler = rates | schedule | {CROSSED_FROM: trainer}
    groups = [_group(progress, rates, wd_mult) for wd_mult in (1.0, 0.0)]
    counted = {SAMPLES: samples, "skipped_train_samples": 0, "consumed_valid_samples": 0}
    return Training(groups, None, scheduler, counted, 0)


def _group(progress: RunProgress, rates: Mapping[str, float], wd_mult: float) -> dict[str, Any]:
    """One of the two groups of a job with Megatron's defaults. It takes every setting of Adam's from here."""
    return {
        **rates,
        "wd_mult": wd_mult,
        "lr_mult": 1.0,
        "is_decoupled_lr": False,
        "default_config": True,
        "lr": progress.lr,
        "betas": progress.betas,
        "eps": progress.eps,
        "weight_decay": progress.weight_decay * wd_mult,
        "bias_correction": True,
        "step": progress.step,
    }


def saved_args(training: Training) -> dict[str, Any]:
    """The args that a target saves for a run from another trainer, which had no args of Megatron's to copy."""
    scheduler = training.scheduler or {}
    if CROSSED_FROM not in scheduler:
        return {}
    progress = progress_of(training)
    beta1, beta2 = progress.betas
    return {
        "lr": progress.peak_lr,
        "min_lr": scheduler["min_lr"],
        "adam_beta1": beta1,
        "adam_beta2": beta2,
        "adam_eps": progress.eps,
        "weight_decay": progress.weight_decay,
        _OVERRIDE: True,
        CROSSED_FROM: scheduler[CROSSED_FROM],
    }


def job_args(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The flags for such a run's first job in Megatron, from the args that `saved_args` gave."""
    if CROSSED_FROM not in saved:
        return {}
    return {name: saved.get(name) for name in _OF_THE_OPTIMIZER}
