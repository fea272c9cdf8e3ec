"""Turn state that is stored by position into pieces, one rank's share of a parameter at a time."""

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from reshard.checkpoint.optimizer import MASTER, Inferred, State, Training, split_role
from reshard.checkpoint.tensors import LogicalTensor, Part, Stored
from reshard.containers.blob import Blob
from reshard.encodings.remainder import NARROW
from reshard.errors import InputError, some
from reshard.model import Shape, matrix
from reshard.pieces import Box, Piece, tiles

ALIGNMENT = 64  # of each parameter in a bucket
_MASTER_DTYPES = ("fp32", NARROW)
_MOMENT_DTYPES = ("fp32", "bf16")  # any other needs a scale


class Share(NamedTuple):
    """A parameter as one rank holds it."""

    key: str
    shape: tuple[int, ...]
    dtype: str
    pieces: list[Piece]  # from its own start
    weight: str = ""  # the parameter's first logical tensor, of which this share may hold nothing

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def expert(self) -> bool:
        return ".mlp.experts." in self.key


class FlatRun(NamedTuple):
    """A stretch of a flat array."""

    start: int
    blob: Blob

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.blob.shape)


class Bucket(NamedTuple):
    size: int
    roles: dict[str, list[FlatRun]]

    def edges(self) -> set[int]:
        """Where its chunks start and end."""
        return {edge for runs in self.roles.values() for run in runs for edge in (run.start, run.stop)}


class Placed(NamedTuple):
    share: Share
    start: int
    bucket: Bucket


def aligned(position: int) -> int:
    return position + -position % ALIGNMENT


def of_optimizer(shares: Iterable[Share], experts: bool, apart: bool) -> list[Share]:
    """The shares of a rank's dense optimizer, or of its experts'. Unless those are `apart`, the dense one has all."""
    return [share for share in shares if (apart and share.expert) == experts]


def buffers(chunks: Iterable[Iterable[Share]], experts: bool, apart: bool) -> list[list[Share]]:
    """The buffers of a rank's dense optimizer, or of its experts' where those are `apart`.

    Each model chunk has one buffer for each type, filled from the last parameter to the first.
    """
    filled = []
    for chunk in chunks:
        shares = of_optimizer(chunk, experts, apart)
        for dtype in dict.fromkeys(share.dtype for share in shares):
            filled.append([share for share in reversed(shares) if share.dtype == dtype])
    return filled


class StateGatherer:
    """Collects the parts of each weight's state from the ranks' shares, and proves that they cover it."""

    def __init__(self, weights: Mapping[str, Stored]) -> None:
        self._weights = weights
        # Each of these weights is trained, so it has a master. Its other roles are those that it is found in.
        self._parts: dict[str, list[Part]] = {name + MASTER: [] for name in weights}
        self._inferred: dict[tuple[tuple[str, Box], ...], Inferred] = {}

    def add(self, share: Share, start: int, roles: Mapping[str, Sequence[FlatRun]]) -> None:
        """The share lies from `start` in each role's array. Of copies the first counts, as in Megatron's own saves."""
        pieces = [piece for piece in share.pieces if piece.tensor in self._weights]
        identity = tuple(sorted((piece.tensor, piece.box) for piece in pieces))
        if not pieces or identity in self._inferred:
            return
        self._inferred[identity] = Inferred(share.key, share.size, pieces)
        for suffix, runs in roles.items():
            for piece in pieces:
                self._parts.setdefault(piece.tensor + suffix, [])
            first = max(bisect.bisect_right(runs, start, key=lambda run: run.start) - 1, 0)
            stop = bisect.bisect_left(runs, start + share.size, key=lambda run: run.start)
            for run in runs[first:stop]:
                self._take(run, pieces, start, suffix)

    def _take(self, run: FlatRun, pieces: list[Piece], start: int, suffix: str) -> None:
        """Note what this run holds of the pieces of a share that lies from `start`."""
        if run.blob.dtype not in (_MASTER_DTYPES if suffix == MASTER else _MOMENT_DTYPES):
            raise InputError(f"Its {suffix.removeprefix('#')} is held in {run.blob.dtype}, with no scale to it.")
        shift = start - run.start
        for piece in pieces:
            for part in piece.between(-shift, run.stop - start):
                moved = part._replace(tensor=piece.tensor + suffix, offset=part.offset + shift)
                self._parts[moved.tensor].append(Part(run.blob, moved))

    def state(self, training: Training) -> State:
        if short := [name for name in self._parts if not self._whole(name)]:
            raise InputError(f"It lacks some or all of {some(short)}: a file or a chunk is missing.")
        tensors = {name: LogicalTensor((self._stored(name),)) for name in self._parts}
        return State(tensors, list(self._inferred.values()), training)

    def _stored(self, name: str) -> Stored:
        parts = self._parts[name]
        dtypes = {part.blob.dtype for part in parts}
        if len(dtypes) > 1:
            raise InputError(f"It holds {name} in {' and '.join(sorted(dtypes))}, so its ranks are of different runs.")
        return Stored(dtypes.pop(), self._shape(name), parts)

    def _shape(self, name: str) -> Shape:
        weight, _ = split_role(name)
        return self._weights[weight].shape

    def _whole(self, name: str) -> bool:
        return tiles([part.piece.box for part in self._parts[name]], Box.whole(*matrix(self._shape(name))))
