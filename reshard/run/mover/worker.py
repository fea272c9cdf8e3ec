"""What a task finds where it runs: the stores, and buffers that outlive it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

from reshard.planner.budget import USUAL_LANES, Lanes
from reshard.run.mover.buffers import BufferPool
from reshard.storage import Reader, Writer

TaskResult = TypeVar("TaskResult", covariant=True)


@dataclass(frozen=True)
class Setup:
    """Sent to each worker once. Only this holds credentials: tasks never do."""

    stores: Mapping[str, Reader]  # tasks name them
    memory: int  # bytes that one worker may use
    most_lanes: Lanes = USUAL_LANES  # that this memory has room for

    @property
    def lanes(self) -> int:
        """A disk answers so soon that a second task at once only adds memory, and waiting for the interpreter."""
        return self.most_lanes.tasks if any(store.remote for store in self.stores.values()) else 1


class Worker:
    def __init__(self, setup: Setup, count: int = 1) -> None:
        """It has the memory of `count` workers, where those are threads of one process."""
        self.stores = setup.stores
        # A task that needs one of each takes that for its outputs first, so no two wait for each other.
        self.for_outputs = BufferPool(count * setup.most_lanes.writers)
        self.for_reads = BufferPool(count * setup.most_lanes.readers)

    def writer(self, name: str) -> Writer:
        """The store of this name, for a task that writes to it."""
        store = self.stores[name]
        if not isinstance(store, Writer):
            raise TypeError(f"{store!r} can only be read")
        return store


class Task(Protocol[TaskResult]):
    """Picklable work that gives the same bytes when run twice, and returns a small receipt."""

    def run(self, worker: Worker) -> TaskResult: ...
