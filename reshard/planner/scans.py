"""Reads that only measure: whole tensors, a checkpoint's parts and replicas, and its master weights."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import MASTER
from reshard.checkpoint.tensors import Part, Replica, Sources, Stored
from reshard.dtypes import BITS, Values, numeric
from reshard.model import matrix
from reshard.ops.base import Copy, Fetch, Need, Op, Ref
from reshard.pieces import Box
from reshard.planner import reads
from reshard.planner.budget import Budget
from reshard.planner.recipes import Recipe


class Key(NamedTuple):
    """A stored part."""

    tensor: str
    box: Box
    replica: int | None = None


@dataclass(frozen=True, slots=True)
class Rounded(Op):
    """A master weight in the model's type. It also fetches the weight, for the two to be compared."""

    master: Ref
    weight: Ref
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return [(self.master, box), (self.weight, box)]

    def apply(self, box: Box, fetch: Fetch) -> Values:
        with np.errstate(over="ignore", invalid="ignore"):
            return fetch(self.master, box).view(np.float32).astype(numeric(self.dtype)).view(BITS[self.dtype])


def whole(recipes: Mapping[str, Recipe], budget: Budget, *sources: Checkpoint) -> list[reads.Batch]:
    """Each move's purpose is its tensor's name."""
    wants = (reads.Want(op, Box.whole(*matrix(shape)), name) for name, (op, shape) in recipes.items())
    stored = Sources({name: tensors for source in sources for name, tensors in source.sources().tensors.items()})
    return list(reads.schedule(wants, stored, budget.reads))


def parts(source: Checkpoint, names: Iterable[str], replicas: list[Replica], budget: Budget) -> list[reads.Batch]:
    """Each stored part of these tensors, each replica, and each part that a replica repeats."""
    keys = {Key(name, part.piece.box) for name in names for part in source.stored[name].parts}
    keys |= {Key(*replica.part.piece[:2]) for replica in replicas if replica.first_key}
    wants = (reads.Want(source.copy(key.tensor), key.box, key) for key in sorted(keys))
    moves = list(reads.moves(wants, source.sources(), budget.reads))
    for number, replica in enumerate(replicas):
        moves += part(source.ref(replica.part.piece.tensor).source, replica.part, number, budget)
    return list(reads.batched(moves, budget.reads))


def part(source: str, held: Part, replica: int | None, budget: Budget) -> Iterator[reads.Move]:
    (name, box) = held.piece[:2]
    dtype = held.blob.dtype
    want = reads.Want(Copy(ref := Ref(source, name), dtype), box, Key(name, box, replica))
    return reads.moves([want], {ref: Stored(dtype, (box.bottom, box.right), [held])}, budget.reads)


def masters(source: Checkpoint, budget: Budget) -> list[reads.Batch]:
    """Each master weight whose place was inferred, beside the weight. A move's purpose is its share and its piece."""
    wants = []
    for number, share in enumerate(source.inferred):
        for piece in share.pieces:
            weight = source.copy(piece.tensor)
            op = Rounded(source.ref(piece.tensor + MASTER), weight.ref, weight.dtype)
            wants.append(reads.Want(op, piece.box, (number, piece)))
    return list(reads.schedule(wants, source.sources(), budget.reads))
