"""Prove a rebuilt layout of optimizer state, before anything is written."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from reshard.digest import MODULUS
from reshard.dtypes import Values
from reshard.errors import InputError
from reshard.formats.checkpoint import Checkpoint
from reshard.pieces import Piece
from reshard.planner import masters
from reshard.planner.reads import Batch
from reshard.run.digests import Digester
from reshard.run.mover.stream import Traffic, stream
from reshard.run.mover.worker import Worker

_BASE = 0x9E3779B97F4A7C15
_REMEDY = "Save it with --dist-ckpt-optim-fully-reshardable, or convert the weights alone: --optimizer drop."


@dataclass(frozen=True)
class MasterTask:
    batch: Batch
    band: int

    def run(self, worker: Worker) -> tuple[tuple[dict[int, int], dict[int, int]], Traffic]:
        """For each share, how many values differ, and a fingerprint of its weights."""
        unequal: Counter[int] = Counter()
        prints: Counter[int] = Counter()
        traffic = Traffic()
        for want, box, fetch in stream(self.batch, worker, self.band, traffic):
            number, piece = want.purpose
            weights = fetch(piece.tensor, box)
            unequal[number] += int(np.count_nonzero(want.op.apply(box, fetch) != weights))
            prints[number] += _fingerprint(weights, piece.part(box))
        return (unequal, prints), traffic


def check_masters(source: Checkpoint, digester: Digester) -> Traffic:
    """A master that rounds to a weight belongs to it, unless it rounds to another weight as well."""
    unequal: Counter[int] = Counter()
    prints: Counter[int] = Counter()
    total = Traffic()
    if not source.inferred:
        return total
    batches = masters.probes(source.inferred, source.tensors, digester.budget)
    for counts, sums in digester.each(MasterTask, batches, "Proving master weights", total):
        unequal.update(counts)
        prints.update(sums)
    where = f"The optimizer state in {source.store.url} names no parameters"
    for number, share in enumerate(source.inferred):
        if unequal[number]:
            raise InputError(
                f"{where}, and the master weight at the place of {share.key!r} does not round to it "
                f"({unequal[number]} of {share.size} values differ). {_REMEDY}"
            )
    owners: dict[tuple[int, int], int] = {}
    for number, share in enumerate(source.inferred):
        if (first := owners.setdefault((share.size, prints[number] % MODULUS), number)) != number:
            one, other = (share.pieces[0].tensor for share in (source.inferred[first], share))
            raise InputError(
                f"{where}, and {one} and {other} cannot be told apart, since their weights are equal. {_REMEDY}"
            )
    return total


def _fingerprint(bits: Values, piece: Piece) -> int:
    """Unlike a digest, it goes by place in the share, so shares of different tensors or ranks can be compared."""
    rows, columns = bits.shape
    by_row = np.einsum("rc,c->r", bits, _powers(piece.column_step, columns), dtype=np.uint64)
    return int(np.dot(by_row, _powers(piece.row_step, rows))) * pow(_BASE, piece.offset, MODULUS) % MODULUS


def _powers(step: int, count: int) -> Values:
    factors = np.full(count, pow(_BASE, step, MODULUS), np.uint64)
    factors[0] = 1
    return np.cumprod(factors)
