"""FSDP1's flat parameters: one for each wrapped module, with its parameters end to end, in equal shards."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from reshard.formats.verl.model import StateDictItem

# With use_orig_params, a parameter starts at a multiple of 16 bytes, in the type of 4 or 2 bytes that FSDP computes in.
ALIGNMENTS = (4, 8)
MAX_LISTS = 8  # past that, only those with the most parameters are tried
_IN_A_LIST = re.compile(r"(?P<list>.+?)\.[0-9]+\.")


class Wrapping(NamedTuple):
    """Which modules FSDP1 wraps. What they do not hold is the root's."""

    lists: frozenset[str]  # the paths of lists of modules, such as the decoder's layers, of which it wraps each
    alignment: int = 1  # in elements


class FlatMember(NamedTuple):
    parameter: StateDictItem
    start: int  # in the flat parameter


class FlatShare(NamedTuple):
    """The elements of a parameter that a rank holds."""

    parameter: StateDictItem
    start: int
    stop: int
    at: int  # in the rank's shard of the flat parameter


class FlatParameter(NamedTuple):
    members: list[FlatMember]
    size: int

    def shard_size(self, ranks: int) -> int:
        """The last shards are filled up with zeros."""
        return -(-self.size // ranks)

    def shares(self, rank: int, ranks: int) -> Iterator[FlatShare]:
        size = self.shard_size(ranks)
        for parameter, first in self.members:
            start = max(rank * size - first, 0)
            stop = min((rank + 1) * size - first, parameter.size)
            if start < stop:
                yield FlatShare(parameter, start, stop, first + start - rank * size)


def flat_parameters(parameters: Sequence[StateDictItem], wrapping: Wrapping) -> list[FlatParameter]:
    """In the optimizer's order: the root's comes first."""
    by_module: dict[str, list[StateDictItem]] = {"": []}
    for parameter in parameters:
        match = _IN_A_LIST.match(parameter.key)
        module = match[0] if match and match["list"] in wrapping.lists else ""
        by_module.setdefault(module, []).append(parameter)
    return [_joined(inside, wrapping.alignment) for inside in by_module.values() if inside]


def _joined(parameters: list[StateDictItem], alignment: int) -> FlatParameter:
    members = []
    size = 0
    for parameter in parameters:
        size += -size % alignment
        members.append(FlatMember(parameter, size))
        size += parameter.size
    return FlatParameter(members, size)


def shares_by_key(parameters: Sequence[StateDictItem], wrapping: Wrapping, ranks: int) -> list[dict[str, range]]:
    """For each rank, the elements that it holds of each parameter that reaches into its shard."""
    flat = flat_parameters(parameters, wrapping)
    by_rank = []
    for rank in range(ranks):
        shares = itertools.chain.from_iterable(one.shares(rank, ranks) for one in flat)
        by_rank.append({share.parameter.key: range(share.start, share.stop) for share in shares})
    return by_rank


def possible_wrappings(parameters: Sequence[StateDictItem], alignments: Sequence[int] = (1,)) -> Iterator[Wrapping]:
    """Every policy that wraps whole layers. verl's is one of them, and which it is only transformers' code says."""
    matches = filter(None, (_IN_A_LIST.match(parameter.key) for parameter in parameters))
    lists = [name for name, _ in Counter(match["list"] for match in matches).most_common(MAX_LISTS)]
    for count, alignment in itertools.product(range(len(lists) + 1), alignments):
        for chosen in itertools.combinations(lists, count):
            yield Wrapping(frozenset(chosen), alignment)
