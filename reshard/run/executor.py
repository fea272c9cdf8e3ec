"""How tasks are handed out, and the executor that runs them on threads."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Self, TypeVar

from reshard.machine import cores
from reshard.planner.budget import LANES
from reshard.run.mover.worker import Setup, Task, Worker

T = TypeVar("T")
MAX_LOCAL_WORKERS = 8  # threads share one interpreter, which stops scaling about here


def default_workers() -> int:
    return min(cores(), MAX_LOCAL_WORKERS)


class Executor(ABC):
    workers: int

    @abstractmethod
    def run(self, tasks: Iterable[Task[T]]) -> Iterator[tuple[int, T]]:
        """Each task's position and result, as it finishes. Takes tasks lazily, and raises the first failure."""

    @abstractmethod
    def on_every_node(self, task: Task[T]) -> dict[str, T]:
        """The task's result on each machine that has a worker, by the machine's name."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers. No task is still writing when this returns."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class LocalExecutor(Executor):
    def __init__(self, setup: Setup, workers: int | None = None) -> None:
        self.workers = workers or default_workers()
        self._worker = Worker(setup)
        self._lanes = max(self.workers * setup.lanes, LANES)
        self._threads = ThreadPoolExecutor(self._lanes, "mover")

    def run(self, tasks: Iterable[Task[T]]) -> Iterator[tuple[int, T]]:
        waiting = enumerate(tasks)
        running: dict[Future[T], int] = {}
        while True:
            for position, task in itertools.islice(waiting, self._lanes + 1 - len(running)):
                running[self._threads.submit(task.run, self._worker)] = position
            if not running:
                return
            # Without a timeout, Python can miss a Ctrl-C that lands just before the wait.
            for future in wait(running, timeout=0.5, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()

    def on_every_node(self, task: Task[T]) -> dict[str, T]:
        return {"this machine": task.run(self._worker)}

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
