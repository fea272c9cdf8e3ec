"""What the driver and a node's supervisor send each other."""

import itertools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from reshard.gc import gc_paused
from reshard.run.executor import Series
from reshard_actors.logs import Message

Item = tuple[int, int]  # a series' key, and a task's number. A plain tuple, since there is one for each task


class Quota(NamedTuple):
    movers: int = 0
    cpus: float = 1  # for each of those
    on_caller: int = 0  # more, which ask Ray for nothing


class Order(NamedTuple):
    key: int  # of the series
    series: Any  # packed, or a reference to that. None if the node has it
    ranges: list[range]


class Checked(NamedTuple):
    results: list[Any]
    failure: BaseException | None = None


class Finished(NamedTuple):
    """Some tasks of one series."""

    ranges: list[range]
    total: bytes  # of their results, pickled

    @property
    def numbers(self) -> list[int]:
        return list(itertools.chain(*self.ranges))


@dataclass
class NodeReport:
    """What has happened since the last."""

    started: int = 0  # the movers that are up now
    cpus: float = 0  # and what those hold
    memory: int = 0
    done: dict[int, Finished] = field(default_factory=dict)  # by series
    returned: list[Item] = field(default_factory=list)  # for want of movers
    lost: list[Item] = field(default_factory=list)  # with the movers that held them
    causes: list[str] = field(default_factory=list)  # of each mover's death
    warnings: list[Message] = field(default_factory=list)
    failures: dict[int | None, BaseException] = field(default_factory=dict)  # by series. None: the node's own


def pack(series: Series) -> bytes:
    """A large plan's names shrink tenfold, and every node fetches them from the driver's."""
    with gc_paused():
        return zlib_ng.compress(pickle.dumps(series, pickle.HIGHEST_PROTOCOL), 1)


def unpack(data: bytes) -> Series:
    with gc_paused():
        series: Series = pickle.loads(zlib_ng.decompress(data))
    return series


def as_ranges(numbers: Sequence[int]) -> list[range]:
    """The numbers in their order, with each run of consecutive ones as a range."""
    ranges = []
    first = 0
    for at, number in enumerate(numbers, 1):
        if at == len(numbers) or numbers[at] != number + 1:
            ranges.append(range(numbers[first], number + 1))
            first = at
    return ranges
