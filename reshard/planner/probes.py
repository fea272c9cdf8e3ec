"""Reads that only take digests: of whole tensors, and of the replicas that a checkpoint holds."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from reshard.formats.stored import ADAPTER_STORE, Part, Replica, Stored
from reshard.model import matrix
from reshard.ops.base import Copy
from reshard.pieces import Box
from reshard.planner import reads
from reshard.planner.budget import Budget
from reshard.planner.recipes import Recipes


class Key(NamedTuple):
    """What a digest is of."""

    tensor: str
    box: Box | None = None  # None for the whole tensor
    replica: int | None = None


def whole(recipes: Recipes, stored: Mapping[str, Stored], budget: Budget) -> list[reads.Batch]:
    wants = (reads.Want(op, Box.whole(*matrix(shape)), Key(name)) for name, (op, shape) in recipes.items())
    return list(reads.schedule(wants, stored, budget.reads))


def parts(
    names: Iterable[str], replicas: list[Replica], stored: Mapping[str, Stored], budget: Budget
) -> list[reads.Batch]:
    """Each stored part of these tensors, each replica, and each part that a replica repeats."""
    keys = {Key(name, part.piece.box) for name in names for part in stored[name].parts}
    keys |= {Key(*replica.part.piece[:2]) for replica in replicas if replica.first_key}
    wants = [reads.Want(Copy(key.tensor, stored[key.tensor].dtype), key.box, key) for key in sorted(keys) if key.box]
    copies, store = {}, next((tensor.store for tensor in stored.values() if tensor.store != ADAPTER_STORE), 0)
    for number, ((blob, piece), *_) in enumerate(replicas):
        alias = f"{piece.tensor}@{number}"
        shape = (piece.box.bottom, piece.box.right)
        copies[alias] = Stored(blob.dtype, shape, [Part(blob, piece._replace(tensor=alias))], store)
        wants.append(reads.Want(Copy(alias, blob.dtype), piece.box, Key(piece.tensor, piece.box, number)))
    return list(reads.schedule(wants, {**stored, **copies}, budget.reads))
