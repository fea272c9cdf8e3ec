"""Find whose state lies where in buckets whose order cannot be rebuilt: some weights were frozen, or there is a tower.

Megatron cuts a chunk at both ends of a parameter, and a master weight rounds to its weight. So the size and the first
values at a place name the parameter. The workers then prove every value, as for any state that is found by position.
"""

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from reshard import kernels
from reshard.checkpoint.optimizer import MASTER
from reshard.checkpoint.tensors import Stored
from reshard.containers.elements import read_elements
from reshard.dtypes import BITS, Values
from reshard.errors import InputError
from reshard.formats.megatron.optimizer.shares import Bucket, FlatRun, Placed, Share, aligned
from reshard.pieces import Piece
from reshard.storage import Reader
from reshard.storage.parallel import for_each

_HEAD = 1024  # values that are compared


class _ShareKind(NamedTuple):
    """Shares that are compared alike."""

    size: int
    dtype: str
    known: int  # how many of the first values are. Those of padding and of a dropped MTP layer are not


class Finder:
    """Places the shares of one checkpoint, a rank at a time."""

    def __init__(self, store: Reader, weights: Mapping[str, Stored]) -> None:
        self._store = store
        self._weights = weights
        self._first_values = functools.lru_cache(4096)(self._read_first_values)  # ranks share most of their weights

    def place(self, shares: Sequence[Share], buckets: Sequence[Bucket]) -> list[Placed] | None:
        """Those of a rank's shares that its buckets hold. None if the buckets hold anything else."""
        shares = [share for share in shares if share.dtype in kernels.TYPES]
        heads = for_each(self._store, self._head, shares)
        kinds: dict[_ShareKind, dict[bytes, list[Share]]] = {}
        for share, head in zip(shares, heads, strict=True):
            kind = _ShareKind(share.size, share.dtype, head.size)
            kinds.setdefault(kind, {}).setdefault(head.tobytes(), []).append(share)
        placed = []
        for bucket in buckets:
            in_bucket = self._in_bucket(kinds, bucket)
            if in_bucket is None:
                return None
            placed += in_bucket
        return placed

    def _in_bucket(
        self, kinds: Mapping[_ShareKind, Mapping[bytes, list[Share]]], bucket: Bucket
    ) -> list[Placed] | None:
        runs = bucket.roles.get(MASTER, [])
        if any(run.blob.dtype != "fp32" for run in runs):  # a remainder says nothing of its weight
            return None
        starts = [run.start for run in runs if run.start == aligned(run.start)]
        masters = dict(zip(starts, for_each(self._store, functools.partial(self._masters, runs), starts), strict=True))
        edges = bucket.edges()
        placed = []
        start = 0
        while start < bucket.size:
            if start not in masters:
                return None
            found = {}
            for kind, by_head in kinds.items():
                if start + kind.size in edges:
                    head = _rounded(masters[start][: kind.known], kind.dtype)
                    found[kind] = by_head.get(head.tobytes(), [])
            share = _the_one(found)
            if share is None:
                return None
            placed.append(Placed(share, start, bucket))
            start = aligned(start + share.size)
        return placed

    def _masters(self, runs: Sequence[FlatRun], start: int) -> Values:
        """The master weights from a run's start on. Another data-parallel rank may have saved some of them."""
        first = bisect.bisect_left(runs, start, key=lambda run: run.start)
        stop = bisect.bisect_left(runs, start + _HEAD, key=lambda run: run.start)
        counts = [(run.blob, min(run.stop, start + _HEAD) - run.start) for run in runs[first:stop]]
        return np.concatenate([read_elements(self._store, blob, 0, count) for blob, count in counts])

    def _head(self, share: Share) -> Values:
        """A share's first values, up to the first that is not known."""
        pieces = [part for piece in share.pieces if piece.tensor in self._weights for part in piece.between(0, _HEAD)]
        return self._first_values(tuple(pieces), share.dtype)

    def _read_first_values(self, pieces: tuple[Piece, ...], dtype: str) -> Values:
        values = np.zeros(_HEAD, BITS[dtype])
        known = np.zeros(_HEAD + 1, bool)
        for piece in pieces:
            for blob, stored in self._weights[piece.tensor].near(piece.box):
                if box := stored.box.overlap(piece.box):
                    part = stored.part(box)
                    read = read_elements(self._store, blob, part.offset, part.end)
                    piece.part(box).view(values)[...] = part.view(read, part.offset)
            piece.view(known)[...] = True
        return values[: known.argmin()]


def _rounded(masters: Values, dtype: str) -> Values:
    bits = np.empty((1, masters.size), BITS[dtype])
    if masters.size:
        kernels.loops.cast(masters[None], "fp32", bits, dtype)
    return bits


def _the_one(found: Mapping[_ShareKind, list[Share]]) -> Share | None:
    """The share that has these values. Failing that, the smallest that fits and whose values nobody needs."""
    by_values = [share for kind, shares in found.items() if kind.known for share in shares]
    if not by_values:
        unneeded = [share for shares in found.values() for share in shares]
        return min(unneeded, key=lambda share: share.size, default=None)
    first, *others = by_values
    for other in others:
        if other.pieces != first.pieces:  # a tied embedding can be on a rank twice
            raise InputError(
                f"Its buckets name no parameters, and {first.key!r} and {other.key!r} cannot be told apart, since "
                "their weights start alike. Use a later save, or one with --dist-ckpt-optim-fully-reshardable."
            )
    return first
