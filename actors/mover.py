"""The actor that runs tasks. It holds the stores and the buffers, and imports no torch."""

import contextlib
import threading
from collections.abc import Sequence
from typing import TypeVar

import ray

from reshard.errors import StorageError
from reshard.run.worker import LANES, Setup, Task, Worker

T = TypeVar("T")


class Mover:
    def __init__(self, setup: Setup) -> None:
        self._worker = Worker(setup)
        self._lanes = threading.Semaphore(LANES)
        self._stopped = False

    def start(self, checks: Sequence[Task[object]]) -> str:
        """Pass the checks that the other nodes passed, and return this node's id."""
        for check in checks:
            check.run(self._worker)
        return str(ray.get_runtime_context().get_node_id())

    def run(self, task: Task[T]) -> T:
        with self._lanes:
            if self._stopped:
                raise StorageError("The mover is stopping.")
            return task.run(self._worker)

    def stop(self) -> None:
        """Return when no task is running, or ever will."""
        self._stopped = True
        with contextlib.ExitStack() as held:
            for store in self._worker.stores:
                held.enter_context(store.stopping())
            for _ in range(LANES):
                held.enter_context(self._lanes)
