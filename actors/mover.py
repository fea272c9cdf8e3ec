"""The actor that runs tasks. It holds the stores and the buffers, and imports no torch."""

from collections.abc import Sequence
from typing import TypeVar

import ray

from reshard.run.worker import Setup, Task, Worker

T = TypeVar("T")


class Mover:
    def __init__(self, setup: Setup) -> None:
        self._worker = Worker(setup)

    def start(self, checks: Sequence[Task[object]]) -> str:
        """Pass the checks that the other nodes passed, and return this node's id."""
        for check in checks:
            check.run(self._worker)
        return str(ray.get_runtime_context().get_node_id())

    def run(self, task: Task[T]) -> T:
        return task.run(self._worker)
