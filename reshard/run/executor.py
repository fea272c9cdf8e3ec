"""How tasks are handed out, and the executor that runs them on threads."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, Self, TypeVar

from reshard.machine import cores
from reshard.planner.budget import Lanes
from reshard.run.mover.worker import Setup, Task, Worker

T = TypeVar("T")
MAX_LOCAL_WORKERS = 8  # threads share one interpreter, which stops scaling about here


def default_workers() -> int:
    return min(cores(), MAX_LOCAL_WORKERS)


class Series(ABC):
    """Numbered tasks. A node is sent the series once, and after that only ranges of numbers."""

    @abstractmethod
    def task(self, number: int) -> Task[Any]:
        """Several threads may ask at once."""

    def total(self, results: Mapping[int, Any]) -> Any:
        """What a node sends back for these results."""
        return results

    def only(self, numbers: Iterable[int]) -> "Series":
        """What a node needs to run these."""
        return self


class Listed(Series):
    """Tasks that are made already, and travel one by one."""

    def __init__(self, tasks: Mapping[int, Task[Any]]) -> None:
        self.tasks = tasks

    def task(self, number: int) -> Task[Any]:
        return self.tasks[number]

    def only(self, numbers: Iterable[int]) -> Series:
        return Listed({number: self.tasks[number] for number in numbers})


class Backlog(deque[tuple[Series, int]]):
    """The tasks that are yet to be handed out, each as its series and its number."""

    def add(self, series: Series, numbers: Iterable[int], first: bool = False) -> None:
        items = [(series, number) for number in numbers]
        if first:
            self.extendleft(reversed(items))
        else:
            self.extend(items)


class Executor(ABC):
    workers: int
    kept = False  # for the next job of a `Pool`

    @abstractmethod
    def use(self, setup: Setup) -> None:
        """Give the workers another job's stores, and forget the last one's `on_every_node`."""

    @abstractmethod
    def work(self, backlog: Backlog) -> Iterator[tuple[Series, list[int], Any]]:
        """Tasks that have finished, and their total. The backlog may grow meanwhile. Raises the first failure."""

    @abstractmethod
    def on_every_node(self, task: Task[T]) -> dict[str, T]:
        """The task's result on each machine that has a worker, by the machine's name."""

    @abstractmethod
    def close(self) -> None:
        """Stop the workers. No task is still writing when this returns."""

    def run(self, tasks: Sequence[Task[T]]) -> Iterator[tuple[int, T]]:
        """Each task's position and result, as it finishes."""
        backlog = Backlog()
        backlog.add(Listed(dict(enumerate(tasks))), range(len(tasks)))
        for _, _, results in self.work(backlog):
            yield from results.items()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Pool:
    """One executor for jobs that run one after another. A job that fails closes it, and the next gets a new one."""

    def __init__(self, start: Callable[[Setup], Executor]) -> None:
        self._start = start
        self._executor: Executor | None = None
        self._most_lanes = Lanes.even(0)

    def start(self, setup: Setup) -> Executor:
        if self._executor and self._executor.kept and setup.most_lanes >= self._most_lanes:
            self._executor.use(setup)
        else:
            self.close()
            self._most_lanes = setup.most_lanes
            self._executor = self._start(setup)
            self._executor.kept = True
        return self._executor

    def close(self) -> None:
        if self._executor and self._executor.kept:
            self._executor.close()


class LocalExecutor(Executor):
    def __init__(self, setup: Setup, workers: int | None = None) -> None:
        self.workers = workers or default_workers()
        self._worker = Worker(setup, self.workers)
        self._lanes = max(self.workers * setup.lanes, setup.most_lanes.readers)
        self._threads = ThreadPoolExecutor(self._lanes, "mover")

    def work(self, backlog: Backlog) -> Iterator[tuple[Series, list[int], Any]]:
        running: dict[Future[Any], tuple[Series, int]] = {}
        while backlog or running:
            while backlog and len(running) <= self._lanes:
                series, number = backlog.popleft()
                future = self._threads.submit(self._run, series, number)
                running[future] = series, number
            # Without a timeout, Python can miss a Ctrl-C that lands just before the wait.
            wait(running, timeout=0.5, return_when=FIRST_COMPLETED)
            finished = [future for future in running if future.done()]  # `wait` leaves out those that `close` cancels
            for future in finished:
                series, number = running.pop(future)
                yield series, [number], series.total({number: future.result()})

    def submit(self, task: Task[T]) -> Future[T]:
        """Start a task, for a caller that goes on meanwhile."""
        return self._threads.submit(task.run, self._worker)

    def _run(self, series: Series, number: int) -> Any:
        """A task is made where it runs, as on a node, so that the driver is free to hand out the next."""
        return series.task(number).run(self._worker)

    def use(self, setup: Setup) -> None:
        self._worker.stores = setup.stores

    def on_every_node(self, task: Task[T]) -> dict[str, T]:
        return {"this machine": task.run(self._worker)}

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
