"""Take the rows that pad a run's vocabulary as tensors, so that they and their state go wherever the weights do."""

import dataclasses
from collections.abc import Container, Mapping

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import Inferred, State
from reshard.checkpoint.record import record_of
from reshard.checkpoint.run_state import PADDING_ROWS
from reshard.checkpoint.tensors import Stored
from reshard.containers.unpickle import fields
from reshard.model import Shape


def with_padding(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with those rows among its tensors. Of their copies the first counts, as it does on loading."""
    optimizer = checkpoint.optimizer
    if optimizer is None or not checkpoint.run_state.padding:
        return checkpoint
    padding = {name: tensor._replace(replicas=()) for name, tensor in checkpoint.run_state.padding.items()}

    def read(weights: Mapping[str, Stored]) -> State:
        state = optimizer.read(weights)
        return state._replace(inferred=_provable(state.inferred))

    tensors = {**checkpoint.tensors, **padding}
    return dataclasses.replace(checkpoint, tensors=tensors, optimizer=optimizer._replace(read=read))


def _provable(shares: list[Inferred]) -> list[Inferred]:
    """Two ranks' padding is often equal, so its place is proved by the rows and the shares around it."""
    provable = []
    for share in shares:
        pieces = [piece for piece in share.pieces if not piece.tensor.endswith(PADDING_ROWS)]
        if len(pieces) == len(share.pieces):
            provable.append(share)
        elif pieces:
            provable.append(share._replace(pieces=pieces))
    return provable


def as_written(checkpoint: Checkpoint, recorded: Container[str]) -> Checkpoint:
    """A target, with those rows if they are among the tensors that were written. Otherwise they are mere zeros."""
    if any(name in recorded for name in checkpoint.run_state.padding):
        return with_padding(checkpoint)
    return checkpoint


def should_be_equal(a: Checkpoint, b: Checkpoint) -> bool:
    """Whether reshard has written one of the two with those rows, and neither without."""
    shapes = _shapes(a)
    if not shapes or shapes != _shapes(b):
        return False
    records = [record for record in (record_of(a.store), record_of(b.store)) if record]
    return bool(records) and all(shapes.keys() <= fields(record.get("tensors")).keys() for record in records)


def kept_shapes(checkpoint: Checkpoint) -> dict[str, Shape]:
    """The tensors of those rows, if they go along with the optimizer's state."""
    if not checkpoint.training:
        return {}
    return {name: shape for name, shape in _shapes(checkpoint).items() if name in checkpoint.tensors}


def _shapes(checkpoint: Checkpoint) -> dict[str, Shape]:
    return {name: tensor.main.shape for name, tensor in checkpoint.run_state.padding.items()}
