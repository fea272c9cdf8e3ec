"""Keep part of a checkpoint's tensors. The optimizer's state follows its weights, or is marked as stale."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import State, split_role
from reshard.checkpoint.tensors import LogicalTensor, Stored, within_rows
from reshard.pieces import Piece


class TensorSelection(NamedTuple):
    """What is left of each tensor after an edit."""

    name_of: Callable[[str], str | None] = str  # its new name. None leaves it out
    rows: Mapping[str, int] = {}  # how many are kept, of the tensors that lose their last

    def tensors(self, tensors: Mapping[str, LogicalTensor]) -> dict[str, LogicalTensor]:
        kept = {}
        for name, tensor in tensors.items():
            weight, role = split_role(name)
            new_name = self.name_of(weight)
            if new_name is None:
                continue
            if weight in self.rows:
                tensor = tensor.first_rows(self.rows[weight])
            kept[new_name + role] = tensor
        return kept

    def state(self, state: State) -> State:
        inferred = []
        for share in state.inferred:
            pieces = [piece for piece in map(self._piece, share.pieces) if piece is not None]
            if pieces:
                inferred.append(share._replace(pieces=pieces))
        return state._replace(tensors=self.tensors(state.tensors), inferred=inferred)

    def _piece(self, piece: Piece) -> Piece | None:
        new_name = self.name_of(piece.tensor)
        if new_name is None:
            return None
        renamed = piece._replace(tensor=new_name)
        if piece.tensor in self.rows:
            return within_rows(renamed, self.rows[piece.tensor])
        return renamed


def selected(source: Checkpoint, selection: TensorSelection) -> Checkpoint:
    optimizer = source.optimizer
    if optimizer is not None:
        read_saved = optimizer.read

        def read(_: Mapping[str, Stored]) -> State:
            # The state was laid out for the model as it was saved.
            return selection.state(read_saved(source.stored))

        optimizer = optimizer._replace(read=read)
    run_state = source.run_state._replace(padding={})  # the state is read for the tensors that were saved as weights
    tensors = selection.tensors(source.tensors)
    return dataclasses.replace(source, tensors=tensors, optimizer=optimizer, run_state=run_state)


def with_stale_state(checkpoint: Checkpoint, why: str) -> Checkpoint:
    """Mark the saved state as no longer that of the weights, so that only --optimizer drop goes on."""
    if checkpoint.optimizer is None:
        return checkpoint
    return dataclasses.replace(checkpoint, optimizer=checkpoint.optimizer._replace(stale=why))
