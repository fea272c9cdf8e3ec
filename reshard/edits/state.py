"""What an edit makes of optimizer state. It follows the weights, or is marked so that only --optimizer drop goes on."""

import dataclasses
from collections.abc import Callable, Mapping

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import State
from reshard.checkpoint.tensors import Replica, Stored
from reshard.pieces import Piece

# What is left of a piece after an edit, under its new name. None if nothing is.
PieceEdit = Callable[[Piece], Piece | None]
TensorsEdit = Callable[[Mapping[str, Stored]], dict[str, Stored]]


def with_stale_state(checkpoint: Checkpoint, why: str) -> Checkpoint:
    """For an edit that gives weights to which the saved state does not belong."""
    if checkpoint.optimizer is None:
        return checkpoint
    return dataclasses.replace(checkpoint, optimizer=checkpoint.optimizer._replace(stale=why))


def selected(source: Checkpoint, edit_tensors: TensorsEdit, edit_piece: PieceEdit) -> Checkpoint:
    """Keep part of the weights, with their copies and their state. The two functions must select alike."""
    optimizer = source.optimizer
    if optimizer is not None:
        read_saved = optimizer.read

        def read(_: Mapping[str, Stored]) -> State:
            # The state was laid out for the model as it was saved.
            return _selected_state(read_saved(source.tensors), edit_tensors, edit_piece)

        optimizer = optimizer._replace(read=read)
    return dataclasses.replace(
        source,
        tensors=edit_tensors(source.tensors),
        replicas=_selected_replicas(source.replicas, edit_piece),
        optimizer=optimizer,
    )


def _selected_state(state: State, edit_tensors: TensorsEdit, edit_piece: PieceEdit) -> State:
    inferred = []
    for share in state.inferred:
        pieces = [piece for piece in map(edit_piece, share.pieces) if piece is not None]
        if pieces:
            inferred.append(share._replace(pieces=pieces))
    return state._replace(
        tensors=edit_tensors(state.tensors), inferred=inferred, replicas=_selected_replicas(state.replicas, edit_piece)
    )


def _selected_replicas(replicas: list[Replica], edit_piece: PieceEdit) -> list[Replica]:
    kept = []
    for replica in replicas:
        piece = edit_piece(replica.part.piece)
        if piece is not None:
            kept.append(replica._replace(part=replica.part._replace(piece=piece)))
    return kept
