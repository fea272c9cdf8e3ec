"""Add a checkpoint's optimizer state to its tensors, for a job that needs it."""

from reshard.errors import InputError
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.stored import OPTIMIZER_DROPPED
from reshard.formats.training import MASTER, State


def read_state(checkpoint: Checkpoint) -> State:
    """Raises InputError with the cause alone: the remedy depends on what was asked."""
    if checkpoint.optimizer is None:
        raise InputError("It has none that Megatron saved.")
    if checkpoint.adapter:
        raise InputError("It belongs to the base's weights, which the LoRA merge changes.")
    if checkpoint.model.arch.vision:
        raise InputError("reshard does not read the state of a model with a vision tower.")
    return checkpoint.optimizer.read(checkpoint.tensors)


def keep(checkpoint: Checkpoint, state: State) -> None:
    checkpoint.tensors = checkpoint.tensors | state.tensors
    checkpoint.replicas = checkpoint.replicas + state.replicas
    checkpoint.inferred, checkpoint.training = state.inferred, state.training
    checkpoint.dropped.pop(OPTIMIZER_DROPPED, None)


def use_masters(checkpoint: Checkpoint, state: State) -> None:
    """From here on the model's values are the master weights."""
    checkpoint.tensors = checkpoint.tensors | {name: t for name, t in state.tensors.items() if name.endswith(MASTER)}
    checkpoint.inferred, checkpoint.from_master = state.inferred, True
