"""Reads that only measure: whole tensors, a checkpoint's parts and replicas, and its master weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reshard import kernels
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import MASTER, Inferred
from reshard.checkpoint.tensors import Part, Replica, Sources, Stored
from reshard.dtypes import BITS, Values, numeric
from reshard.encodings.remainder import Joined, Remainder, narrowed
from reshard.gc import gc_paused
from reshard.model import matrix
from reshard.ops.base import Copy, Fetch, Need, Op, Ref, floats
from reshard.pieces import Box, new
from reshard.planner import reads
from reshard.planner.budget import Budget
from reshard.planner.recipes import Recipe

SAMPLE = 1 << 19  # of a share's remainders. Half as many are enough to show whether they are its weights'


class PartKey(NamedTuple):
    """Names a stored part, or a replica of one."""

    tensor: str
    box: Box
    replica: int | None = None  # its number among the checkpoint's

    @classmethod
    def of(cls, part: Part, replica: int | None = None) -> "PartKey":
        return new(cls, (part.piece.tensor, part.piece.box, replica))


@dataclass(frozen=True, slots=True)
class Rounded(Op):
    """A master weight in the model's type. It also fetches the weight, for the two to be compared."""

    master: Ref
    weight: Ref
    dtype: str

    def needs(self, box: Box) -> list[Need]:
        return [(self.master, box), (self.weight, box)]

    def apply(self, box: Box, fetch: Fetch) -> Values:
        master = fetch(self.master, box)
        if self.dtype not in kernels.TYPES:
            with np.errstate(over="ignore", invalid="ignore"):
                return master.view(np.float32).astype(numeric(self.dtype)).view(BITS[self.dtype])
        bits = np.empty(box.shape, BITS[self.dtype])
        kernels.loops.cast(kernels.rows(master), "fp32", bits, self.dtype)  # an overflow is one more difference
        return bits


@dataclass(frozen=True, slots=True)
class Near(Rounded):
    """For a master that was itself rounded to fp16: the weight's bits where the two are near, and others elsewhere."""

    def apply(self, box: Box, fetch: Fetch) -> Values:
        master = fetch(self.master, box).view(np.float32)
        weight = floats(Copy(self.weight, self.dtype), box, fetch)
        # Half a step of bf16, a few steps of fp16, and the least step that fp16 has.
        room = np.abs(master) * np.float32(2**-8 + 2**-9) + np.float32(2**-24)
        with np.errstate(invalid="ignore"):
            is_near = np.abs(master - weight) <= room
        bits = fetch(self.weight, box)
        return np.where(is_near, bits, ~bits)


@gc_paused()
def whole(recipes: Mapping[str, Recipe], budget: Budget, *sources: Checkpoint) -> list[reads.Batch]:
    """The reads of all that these recipes make. Each move's purpose is its tensor's name."""
    wants = (reads.Want(op, Box.whole(*matrix(shape)), name) for name, (op, shape) in recipes.items())
    stored: dict[str, Mapping[str, Stored]] = {}
    for source in sources:
        stored.update(source.sources().tensors)
    return list(reads.schedule(wants, Sources(stored), budget.reads))


@gc_paused()
def parts(source: Checkpoint, names: Iterable[str], replicas: list[Replica], budget: Budget) -> list[reads.Batch]:
    """The reads of each stored part of these tensors, each replica, and each part that a replica repeats."""
    limit = budget.reads
    stored = source.stored
    moves: list[reads.Move] = []
    for name in dict.fromkeys(names):
        store = source.ref(name).source
        for stored_part in stored[name].parts:
            moves += part(store, stored_part, None, limit)
    repeated = {PartKey.of(replica.part) for replica in replicas if replica.first_key}
    repeated -= {move.want.purpose for move in moves}
    wants = (reads.Want(source.copy(key.tensor), key.box, key) for key in sorted(repeated))
    moves += reads.moves(wants, source.sources(), limit)
    for number, replica in enumerate(replicas):
        moves += part(store_of(replica, source), replica.part, number, limit)
    return list(reads.batched(moves, limit))


def store_of(replica: Replica, source: Checkpoint) -> str:
    """The name of the store that holds a replica."""
    return replica.overlay or source.ref(replica.part.piece.tensor).source


def part(source: str, stored_part: Part, replica: int | None, limit: int) -> list[reads.Move]:
    """The moves that read one part, as if it were all that its tensor has."""
    blob, piece = stored_part
    op = Copy(new(Ref, (source, piece.tensor)), blob.dtype)
    key = new(PartKey, (piece.tensor, piece.box, replica))
    return reads.copies(new(reads.Want, (op, piece.box, key)), op, (stored_part,), limit)


def masters(source: Checkpoint, budget: Budget) -> list[reads.Batch]:
    """The reads of each master whose place was inferred, and of its weight. A purpose is a share and a piece."""
    wants = []
    for number, share in enumerate(source.inferred):
        if _has_remainders(source, share):
            continue
        for piece in share.pieces:
            weight = source.copy(piece.tensor)
            kind = Rounded if share.exact else Near
            op = kind(source.ref(piece.tensor + MASTER), weight.ref, weight.dtype)
            wants.append(reads.Want(op, piece.box, (number, piece)))
    return list(reads.schedule(wants, source.sources(), budget.reads))


def remainders(source: Checkpoint, budget: Budget) -> list[reads.Batch]:
    """The reads of the first remainders of each large share whose place was inferred. A purpose is a share."""
    wants = []
    for number, share in enumerate(source.inferred):
        if share.size < SAMPLE // 2 or not _has_remainders(source, share):
            continue
        for piece in share.pieces:
            op = Joined(narrowed(source.copy(piece.tensor + MASTER)), source.copy(piece.tensor))
            wants += [reads.Want(op, part.box, number) for part in piece.between(0, SAMPLE)]
    return list(reads.schedule(wants, source.sources(), budget.reads))


def _has_remainders(source: Checkpoint, share: Inferred) -> bool:
    return isinstance(source.tensors[share.pieces[0].tensor + MASTER].encoding, Remainder)
