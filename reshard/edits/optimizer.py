"""Add a checkpoint's optimizer state to its tensors, for a job that needs it."""

import dataclasses
from collections.abc import Mapping

from reshard.checkpoint.checkpoint import Checkpoint, Overlay
from reshard.checkpoint.inventory import OPTIMIZER_DROPPED
from reshard.checkpoint.optimizer import MASTER, State
from reshard.checkpoint.tensors import LogicalTensor
from reshard.errors import InputError
from reshard.formats.megatron.args import interleaved
from reshard.gc import gc_paused


def read_state(checkpoint: Checkpoint) -> State:
    """Read the saved state. An InputError gives the cause alone: the remedy depends on what was asked."""
    if checkpoint.optimizer is None:
        raise InputError("It has none that reshard reads.")
    if checkpoint.optimizer.stale:
        raise InputError(checkpoint.optimizer.stale)
    if checkpoint.overlays:
        raise InputError("It belongs to the base's weights, which the LoRA merge changes.")
    with gc_paused():
        return checkpoint.optimizer.read(checkpoint.stored)


def keep(checkpoint: Checkpoint, state: State) -> Checkpoint:
    """The checkpoint with all of this state among its tensors."""
    return dataclasses.replace(
        checkpoint,
        tensors={**checkpoint.tensors, **_encoded_as_weights(state.tensors, checkpoint)},
        dropped={rule: keys for rule, keys in checkpoint.dropped.items() if rule != OPTIMIZER_DROPPED},
        overlays=checkpoint.overlays | {name: Overlay(*folder) for name, folder in state.folders.items()},
        inferred=state.inferred,
        training=state.training,
    )


def use_masters(checkpoint: Checkpoint, state: State) -> Checkpoint:
    """The checkpoint with the master weights as its model's values."""
    interleaved.require_masters_like_weights(checkpoint.saved_run.args)
    masters = {name: tensor._replace(replicas=()) for name, tensor in state.tensors.items() if name.endswith(MASTER)}
    tensors = {**checkpoint.tensors, **_encoded_as_weights(masters, checkpoint)}
    return dataclasses.replace(checkpoint, tensors=tensors, inferred=state.inferred, from_master=True)


def _encoded_as_weights(state: Mapping[str, LogicalTensor], checkpoint: Checkpoint) -> dict[str, LogicalTensor]:
    """A master weight has its weight's encoding, unless its own includes that. The moments have none."""
    encoded = dict(state)
    for name, weight in checkpoint.tensors.items():
        if weight.encoding and name + MASTER in state and not state[name + MASTER].encoding:
            encoded[name + MASTER] = state[name + MASTER]._replace(encoding=weight.encoding)
    return encoded
