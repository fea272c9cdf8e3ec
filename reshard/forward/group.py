"""A group of ranks, as the driver sees it. Local processes and Ray actors both provide this."""

import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from reshard.errors import ReshardError, StorageError

RANK_BYTES = 500 << 20  # torch, Megatron and transformers, before any weight
RANKS_PER_CORE = 8
AHEAD_BYTES = 256 << 20  # that a rank fetches from a bucket before it needs them
CONNECTIONS = 32  # of one rank to a bucket
REQUEST_BYTES = 8 << 20
KEEP_SHARE = 1 / 16  # of a machine's free memory, for experts that a further pass through the same layer will need
MEMORY_SHARE = 0.6  # of what is free: the rest is for activations, and for whatever else runs here

Call = tuple[str, tuple[Any, ...]]  # a method of rank.rank.ForwardRank, and its arguments
Label = Any  # of a value on the shelf


class Shelf(Protocol):
    """Where a rank leaves large values for other ranks, so that they never pass through the driver."""

    def put(self, value: Any) -> Label: ...

    def get(self, label: Label) -> Any: ...


class Capacity(NamedTuple):
    """The most that a group could be given."""

    gpus: int
    cpus: float
    memory: int
    machines: int = 1
    idle: int = 0  # the GPUs, or else the cores, that are free now


class Group(Protocol):
    def capacity(self) -> Capacity: ...

    def is_ready(self, size: int, megatron: bool) -> bool:
        """Whether a rank could start now, with no machine to wait for.

        Raises if this many could never run, or if a machine lacks a package: megatron-core too, with `megatron`.
        """

    def start(self, size: int, gpus: int) -> int:
        """Have at least this many ranks, and return how many. Any `gpus` of them in a row have a GPU each."""

    def meeting_point(self, first: int = 0) -> str:
        """An address, not used before, at which the ranks from `first` on can form a process group."""

    def run(self, calls: Mapping[int, Call]) -> dict[int, Any]:
        """Make one call on each of these ranks at once. If one fails, all ranks are stopped and it is raised."""

    def forget(self, labels: Iterable[Label]) -> None:
        """Free these values of the shelf."""


def failure(rank: int, error: BaseException) -> ReshardError:
    """A rank's exception, in a form that the driver can unpickle and report."""
    if isinstance(error, ReshardError):
        return error
    frames = traceback.extract_tb(error.__traceback__)[-3:]
    place = " < ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames))
    return StorageError(
        f"Rank {rank} of the forward run failed, and the others were stopped: {type(error).__name__}: "
        f"{str(error)[:500]} (at {place}). If a node or a link failed, run the command again."
    )


def died(rank: int) -> StorageError:
    return StorageError(
        f"Rank {rank} of the forward run died, and the others were stopped. The usual cause is too little memory: "
        "free some, or use a larger machine, and run the command again."
    )
