"""Take Adam's state from one trainer to another. The moments and masters cross, and a trainer's own settings do not."""

import dataclasses
from collections.abc import Callable, Iterator

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import ADAM, MASTER, State, Training, require_algorithms, roles_by_weight
from reshard.checkpoint.progress import progress_of
from reshard.checkpoint.target import WriteOptions
from reshard.errors import InputError, some

Adopt = Callable[[Checkpoint, State, WriteOptions], State]


def crossed(source: Checkpoint, state: State, adopt: Adopt, writing: WriteOptions) -> tuple[Checkpoint, State]:
    """The source with a note of what is left behind, and its state as the target's trainer holds it."""
    require_algorithms(state.tensors, [ADAM])
    if source.model.arch.vision:
        raise InputError("The state of a model with a vision tower stays with the trainer that saved it.")
    # A moment follows its weight's place, but no formula: it is of the gradient, which scales the other way.
    if changed := [name for name in roles_by_weight(state.tensors) if source.tensors[name].updates]:
        raise InputError(f"The target has other values for {some(changed)}, to which the moments do not belong.")
    saved = state.training
    adopted = adopt(source, state, writing)
    left = [*_own_settings(saved), *adopted.own_settings]
    warning = (
        f"Adam's state crosses from {saved.trainer} to {adopted.training.trainer}, with its step, betas, eps, rate and "
        f"weight decay. These do not cross, and are the new job's own: {'; '.join(left)}."
    )
    return dataclasses.replace(source, not_crossed=left, warnings=[*source.warnings, warning]), adopted


def _own_settings(training: Training) -> Iterator[str]:
    yield "the learning-rate schedule"
    yield "which parameters have weight decay"
    each = [progress_of(training._replace(groups=[group])) for group in training.groups]
    if len({progress.peak_lr for progress in each}) > 1:
        yield "the rates of single parameter groups"
    if len({progress.weight_decay for progress in each} - {0}) > 1:
        yield "the weight decays of single parameter groups"
    if any(group.get("decoupled_weight_decay") is False and group.get("weight_decay") for group in training.groups):
        yield "weight decay as an L2 penalty"
    yield "gradient clipping"
    if training.scaler:
        yield "the loss scale"
    yield "the data loader's place"
    yield "RNG state"


def with_masters(checkpoint: Checkpoint, state: State) -> State:
    """The state with a master for each trained weight. Where it has none, the saved weight is the master."""
    masters = {}
    for name, roles in roles_by_weight(state.tensors).items():
        if MASTER not in roles:
            weight = checkpoint.tensors[name]
            if weight.dtype != "fp32":
                raise InputError(f"It holds {name} in {weight.dtype}, and no fp32 master weight for it.")
            masters[name + MASTER] = weight._replace(replicas=())
    return state._replace(tensors=state.tensors | masters)
