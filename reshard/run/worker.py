"""What a task finds where it runs: the stores, and buffers that outlive it."""

import threading
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from reshard.dtypes import Values
from reshard.planner.budget import LANES
from reshard.storage import Store

__all__ = ["LANES", "Setup", "Task", "Worker"]

Result = TypeVar("Result", covariant=True)


@dataclass(frozen=True)
class Setup:
    """Sent to each worker once. Only this holds credentials: tasks never do."""

    stores: tuple[Store, ...]  # tasks name them by position
    memory: int  # bytes that one worker may use


class Worker:
    def __init__(self, setup: Setup) -> None:
        self.stores = setup.stores
        self._lane = threading.local()

    def buffer(self, purpose: str, size: int) -> Values:
        """Bytes for this thread to reuse, since the first touch of fresh memory costs more than a copy."""
        held: dict[str, Values] = vars(self._lane)
        if purpose not in held or len(held[purpose]) < size:
            held.pop(purpose, None)
            held[purpose] = np.empty(size + size // 8, np.uint8)
        return held[purpose][:size]


class Task(Protocol[Result]):
    """Picklable work that gives the same bytes when run twice, and returns a small receipt."""

    def run(self, worker: Worker) -> Result: ...
