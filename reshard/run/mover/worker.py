"""What a task finds where it runs: the stores, and buffers that outlive it."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

from reshard.dtypes import Values
from reshard.planner.budget import LANES
from reshard.storage import Reader, Writer, direct

TaskResult = TypeVar("TaskResult", covariant=True)


@dataclass(frozen=True)
class Setup:
    """Sent to each worker once. Only this holds credentials: tasks never do."""

    stores: Mapping[str, Reader]  # tasks name them
    memory: int  # bytes that one worker may use
    most_lanes: int = LANES  # that this memory has room for

    @property
    def lanes(self) -> int:
        """A disk answers so soon that a second task at once only adds memory, and waiting for the interpreter."""
        return self.most_lanes if any(store.remote for store in self.stores.values()) else 1


class Worker:
    def __init__(self, setup: Setup) -> None:
        self.stores = setup.stores
        self._lane = threading.local()

    def writer(self, name: str) -> Writer:
        """The store of this name, for a task that writes to it."""
        store = self.stores[name]
        if not isinstance(store, Writer):
            raise TypeError(f"{store!r} can only be read")
        return store

    def buffers(self, purpose: str, runs: Iterable[tuple[int, int]]) -> list[Values]:
        """Room for runs of files, each given by its offset and size, and aligned as it is in its file.

        The next call for this purpose on this thread reuses it: the first touch of memory costs more than a copy.
        """
        places = []
        size = 0
        for offset, length in runs:
            size += (offset - size) % direct.alignment(length)
            places.append(slice(size, size + length))
            size += length
        by_purpose: dict[str, Values] = vars(self._lane)
        if purpose not in by_purpose or len(by_purpose[purpose]) < size:
            by_purpose.pop(purpose, None)
            by_purpose[purpose] = direct.page_aligned(size + size // 8)
        return [by_purpose[purpose][place] for place in places]


class Task(Protocol[TaskResult]):
    """Picklable work that gives the same bytes when run twice, and returns a small receipt."""

    def run(self, worker: Worker) -> TaskResult: ...
