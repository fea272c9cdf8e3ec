"""The executor that pushes tasks to mover actors, and gives a dead mover's tasks to the others."""

import contextlib
import itertools
import operator
import pickle
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import ray

from reshard.errors import StorageError
from reshard.planner.bundles import bundle_size
from reshard.run.executor import Executor
from reshard.run.mover.worker import Setup, Task
from reshard_actors import cluster
from reshard_actors.mover_group import LAG_SECONDS, LOST, SURVEY_SECONDS, MoverGroup, MoverHandle, last_line, outcome

T = TypeVar("T")
Bundle = list[tuple[int, Task[Any]]]  # tasks that travel in one call, with their positions
MAX_DEATHS = 5  # of the movers that held one task; more than bad luck explains


class RayExecutor(Executor):
    def __init__(self, setup: Setup, workers: int | None = None) -> None:
        self._setup = setup
        self._running: dict[Any, tuple[MoverHandle, Bundle]] = {}
        with contextlib.ExitStack() as opened:
            if ray.is_initialized():  # its next user, often reshard again, must see the movers' CPUs as free
                opened.callback(time.sleep, LAG_SECONDS)
            opened.enter_context(cluster.connect())
            self._group = MoverGroup(setup, workers)
            opened.callback(self._group.close)
            opened.callback(self._running.clear)
            self._rescale()
            self._opened = opened.pop_all()

    def run(self, tasks: Iterable[Task[T]]) -> Iterator[tuple[int, T]]:
        while self._running:  # left by a run that failed
            self._wait(discard=True)
        waiting, again, deaths = self._bundles(tasks), deque[Bundle](), Counter[int]()
        self._group.begin_waiting()
        while True:
            for mover in self._free_places():
                if (bundle := again.popleft() if again else next(waiting, None)) is None:
                    break
                mover.load += 1
                self._running[_send(mover, [task for _, task in bundle])] = (mover, bundle)
            if not self._running and not again:
                if (bundle := next(waiting, None)) is None:
                    return
                again.append(bundle)
            for bundle, results, failure in self._wait():
                positions = [position for position, _ in bundle]
                if failure is None:
                    yield from zip(positions, pickle.loads(results), strict=True)
                    continue
                if not isinstance(failure, LOST):
                    raise failure
                deaths.update(positions)
                if deaths[positions[0]] >= MAX_DEATHS:
                    raise StorageError(
                        f"{MAX_DEATHS} movers died on the same unit. If the nodes are short of memory, lower "
                        f"--workers; then run the same command again. Ray says: {last_line(failure)}"
                    )
                again.extend([item] for item in bundle)

    def on_every_node(self, task: Task[T]) -> dict[str, T]:
        """Movers that start later run the task too, before any other: one that raises keeps a bad node out."""
        group = self._group
        group.checks.append(task)
        group.begin_waiting()
        results: dict[str, T] = {}
        grace = None
        while True:
            movers = {mover.node: mover for mover in group.movers if mover.node and mover.node not in results}
            for node, reply in [(node, _send(mover, [task])) for node, mover in movers.items()]:
                result, failure = outcome(reply)
                if failure is None:
                    results[node] = pickle.loads(result)[0]
                elif isinstance(failure, LOST):
                    group.lose(movers[node], last_line(failure))
                else:
                    raise failure
            if results:
                grace = grace or time.monotonic() + 10
                if group.expected_nodes() <= results.keys() or time.monotonic() > grace:
                    return {group.events.name(node): result for node, result in results.items()}
            self._wait(discard=True)

    def close(self) -> None:
        self._opened.close()

    def _bundles(self, tasks: Iterable[Task[Any]]) -> Iterator[Bundle]:
        """Tasks whose number is not known go one at a time."""
        left = total = operator.length_hint(tasks)
        waiting = enumerate(tasks)
        while bundle := list(itertools.islice(waiting, bundle_size(left, total, self.workers))):
            left -= len(bundle)
            yield bundle

    def _free_places(self) -> Iterator[MoverHandle]:
        """Idle movers first, so that a short job still uses them all. One call waits in each, to be taken at once."""
        for load in range(self._setup.lanes + 1):
            yield from (mover for mover in self._group.movers if mover.node and mover.load == load)

    def _rescale(self) -> None:
        self._group.rescale()
        self.workers = self._group.size

    def _wait(self, discard: bool = False) -> list[tuple[Bundle, Any, BaseException | None]]:
        """The calls that ended within a moment, each with its results or its failure. Rescales the group meanwhile."""
        self._rescale()
        pending = [*self._group.starting, *self._running]
        if not pending:
            time.sleep(SURVEY_SECONDS / 10)
            return []
        ray.wait(pending, timeout=SURVEY_SECONDS)
        ended = []
        for reply in ray.wait(pending, num_returns=len(pending), timeout=0)[0]:
            if reply not in self._running:
                self._group.started(reply)
                continue
            result, failure = outcome(reply)
            mover, bundle = self._running.pop(reply)
            mover.load -= 1
            if isinstance(failure, LOST):
                self._group.lose(mover, last_line(failure))
            elif mover.node:
                self._group.events.answered(mover.node)
            ended.append((bundle, result, failure))
        return [] if discard else ended


def _send(mover: MoverHandle, tasks: list[Task[Any]]) -> Any:
    return mover.actor.run.remote(pickle.dumps(tasks))
