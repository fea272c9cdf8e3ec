"""How ZeRO flattens parameters and cuts them among the ranks. What does not add up is a ValueError."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

from reshard.containers.blob import Blob, new
from reshard.containers.sharded import Array, Sharded, ShardRun
from reshard.dtypes import SIZE
from reshard.errors import some
from reshard.pieces import Shape


class _JoinedVectors:
    """Vectors, taken as one."""

    def __init__(self, vectors: Sequence[Blob]) -> None:
        self.dtype = vectors[0].dtype
        if any(len(blob.shape) != 1 or blob.strides or blob.dtype != self.dtype for blob in vectors):
            raise ValueError("a partition is not a plain vector")
        self.sizes = [blob.shape[0] for blob in vectors]
        self._vectors = vectors
        self._starts = [0, *itertools.accumulate(self.sizes)]

    def runs(self, first: int, count: int, to: int = 0) -> Iterator[ShardRun]:
        """These elements, as those of a parameter from its element `to`."""
        number = bisect.bisect_right(self._starts, first) - 1
        size = SIZE[self.dtype]
        while count > 0:
            vector = self._vectors[number]
            skipped = first - self._starts[number]
            length = min(count, self.sizes[number] - skipped)
            if length:
                # By position, since there is one for each parameter on each rank.
                offset = vector.offset + skipped * size
                fields = (vector.path, offset, length * size, self.dtype, (length,), None, vector.item, vector.version)
                yield new(ShardRun, (to, length, new(Blob, fields), 0, 1))
            number += 1
            first += length
            count -= length
            to += length


def by_group(shapes: dict[str, Shape], paddings: list[int], shares: list[Blob]) -> dict[str, Array]:
    """The arrays of stages 1 and 2: a group's parameters lie end to end, and the whole is cut."""
    group = _JoinedVectors(shares)
    _require_whole_group(group.sizes, sum(map(math.prod, shapes.values())), paddings)
    arrays: dict[str, Array] = {}
    at = 0
    for (key, shape), padding in zip(shapes.items(), paddings, strict=True):
        size = math.prod(shape)
        arrays[key] = Sharded(group.dtype, shape, list(group.runs(at, size)))
        at += size + padding
    return arrays


def _require_whole_group(sizes: list[int], values: int, paddings: list[int]) -> None:
    """The ranks' shares must be equal up to the group's end, and only the padding there may be left out."""
    total = values + sum(paddings)
    stored = sum(sizes)
    full = sizes[0]
    is_even = sizes == [min(max(stored - rank * full, 0), full) for rank in range(len(sizes))]
    alignment = 2 * len(sizes)
    pads_alike = _divided_up(total, alignment) == _divided_up(stored, alignment)
    last_padding = paddings[-1] if paddings else 0
    if not is_even or not pads_alike or stored < total - last_padding:
        raise ValueError(f"the ranks hold {stored} values of a group of {total}, in parts of {some(map(str, sizes))}")


def by_parameter(shapes: dict[str, Shape], shares: list[list[Blob]]) -> dict[str, Array]:
    """The arrays of stage 3: each parameter is padded and cut, and a rank's parts lie end to end."""
    part_sizes = {key: _divided_up(math.prod(shape), len(shares)) for key, shape in shapes.items()}
    wanted = sum(part_sizes.values())
    ranks = [_JoinedVectors(vectors) for vectors in shares]
    for number, rank in enumerate(ranks):
        if sum(rank.sizes) != wanted:
            raise ValueError(f"rank {number} holds {sum(rank.sizes)} values, and should hold {wanted}")
    arrays: dict[str, Array] = {}
    at = 0
    for key, part_size in part_sizes.items():
        size = math.prod(shapes[key])
        runs: list[ShardRun] = []
        for number, rank in enumerate(ranks):
            start = number * part_size
            runs += rank.runs(at, min(part_size, size - start), start)
        arrays[key] = Sharded(ranks[0].dtype, shapes[key], runs)
        at += part_size
    return arrays


def _divided_up(count: int, by: int) -> int:
    return (count + by - 1) // by
