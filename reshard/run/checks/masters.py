"""Prove a rebuilt layout of optimizer state, before anything is written."""

import typing

import numpy as np

from reshard import kernels
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.digest import MODULUS
from reshard.dtypes import Values
from reshard.encodings.remainder import Joined
from reshard.errors import InputError
from reshard.ops.base import Fetch
from reshard.pieces import Box, Piece
from reshard.planner import scans
from reshard.planner.reads import Want
from reshard.run.checks.remainders import Dependence, dependence
from reshard.run.checks.scan import Scanner

_BASE = 0x9E3779B97F4A7C15
_REMEDY = "Save it with --dist-ckpt-optim-fully-reshardable, or convert the weights alone: --optimizer drop."


def check_masters(source: Checkpoint, scanner: Scanner) -> None:
    """Refuse state that does not lie where its layout was rebuilt to say."""
    where = f"The optimizer state in {source.store.url} names no parameters"
    _check_rounding(source, scanner, where)
    _check_remainders(source, scanner, where)


def _check_rounding(source: Checkpoint, scanner: Scanner, where: str) -> None:
    """A master that rounds to a weight belongs to it, unless it rounds to another weight as well."""
    sums = np.zeros((len(source.inferred), 2), np.uint64)
    batches = scans.masters(source, scanner.budget)
    measured = scanner.scan(_measure, batches, "Proving master weights")
    for (number, _), pair in measured.items():
        sums[number] += pair
    unequal, fingerprints = sums.T.tolist()
    shares = {number: source.inferred[number] for number, _ in sorted(measured)}
    for number, share in shares.items():
        if unequal[number]:
            raise InputError(
                f"{where}, and the master weight at the place of {share.key!r} does not round to it "
                f"({unequal[number]} of {share.size} values differ). {_REMEDY}"
            )
    by_contents: dict[tuple[int, int], int] = {}
    for number, share in shares.items():
        first = by_contents.setdefault((share.size, fingerprints[number]), number)
        if first != number:
            one = source.inferred[first].pieces[0].tensor
            other = share.pieces[0].tensor
            raise InputError(
                f"{where}, and {one} and {other} cannot be told apart, since their weights are equal. {_REMEDY}"
            )


def _check_remainders(source: Checkpoint, scanner: Scanner, where: str) -> None:
    batches = scans.remainders(source, scanner.budget)
    for number, found in sorted(scanner.scan(_dependence, batches, "Proving remainders").items()):
        if found.is_absent:
            key = source.inferred[number].key
            raise InputError(f"{where}, and the remainders at the place of {key!r} are not its weights'. {_REMEDY}")


def _dependence(want: Want, box: Box, fetch: Fetch) -> Dependence:
    master = typing.cast(Joined, want.op)
    return dependence(master.weight.apply(box, fetch), master.low.apply(box, fetch))


def _measure(want: Want, box: Box, fetch: Fetch) -> Values:
    """How many values differ, and a fingerprint of the weights."""
    _, weight = want.op.inputs
    _, whole_piece = want.purpose
    weights = fetch(weight, box)
    piece = whole_piece.part(box)
    return np.array([np.count_nonzero(want.op.apply(box, fetch) != weights), _fingerprint(weights, piece)], np.uint64)


def _fingerprint(bits: Values, piece: Piece) -> int:
    """Unlike a digest, it goes by place in the share, so shares of different tensors or ranks can be compared."""
    per_element = bits.itemsize // 2
    halves = kernels.rows(bits).view(np.uint16)
    down = pow(_BASE, piece.row_step, MODULUS)
    across = pow(_BASE, piece.column_step, MODULUS)
    total = 0
    for half in range(per_element):  # a wider type is taken 16 bits at a time
        total += kernels.loops.fingerprint(kernels.rows(halves[:, half::per_element]), down, across) << 16 * half
    return total * pow(_BASE, piece.offset, MODULUS) % MODULUS
