"""The optimizer state that a run of a model would save, for planning before there is a run."""

import dataclasses
import math
from collections.abc import Mapping

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import ADAM, Optimizer, State, Training
from reshard.checkpoint.tensors import LogicalTensor, Stored
from reshard.containers.blob import Blob
from reshard.dtypes import SIZE
from reshard.formats.megatron import builds
from reshard.formats.megatron.optimizer.roles import FULLY_RESHARDABLE, trained_by

_FILE_SIZE = 5_000_000_000
_NO_PROGRESS = Training(groups=[], scaler=None, scheduler=None, samples={}, operations=0)


def with_assumed_state(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with Adam's state, in files that do not exist."""
    checkpoint.model.require("megatron")
    trained = trained_by(builds.saved_params(checkpoint), checkpoint.saved_run.args)
    tensors = _back_to_back({name: stored for name, stored in checkpoint.stored.items() if trained(name)})
    state = State(tensors, inferred=[], training=_NO_PROGRESS)
    size = sum(tensor.main.nbytes for tensor in tensors.values())
    optimizer = Optimizer(FULLY_RESHARDABLE, size, experts_apart=False, read=lambda weights: state)
    return dataclasses.replace(checkpoint, optimizer=optimizer)


def _back_to_back(trained: Mapping[str, Stored]) -> dict[str, LogicalTensor]:
    tensors = {}
    number = 0
    offset = 0
    shapes = {name + role: tensor.shape for name, tensor in trained.items() for role in ADAM.roles}
    for name, shape in shapes.items():
        if offset >= _FILE_SIZE:
            number += 1
            offset = 0
        blob = Blob(f"state-{number:05d}", offset, math.prod(shape) * SIZE["fp32"], "fp32", shape)
        tensors[name] = LogicalTensor((Stored("fp32", shape, (name, blob)),))
        offset += blob.length
    return tensors
