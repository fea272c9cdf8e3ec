"""The executor that pushes tasks to mover actors, and replaces the movers that die."""

import contextlib
import itertools
import logging
import operator
import pickle
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import ray

from actors import cluster, sizing
from actors.mover import Mover
from reshard.errors import InputError, ReshardError, StorageError
from reshard.planner.bundles import bundle_size
from reshard.run.executor import Executor
from reshard.run.worker import Setup, Task

T = TypeVar("T")
Bundle = list[tuple[int, Task[Any]]]  # tasks that travel in one call, with their positions
MAX_DEATHS = 5  # of the movers that held one task; more than bad luck explains
SURVEY_SECONDS = 1.0
STOP_SECONDS = 10.0
_LOST = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.ObjectLostError)
log = logging.getLogger("reshard")


@dataclass(eq=False)
class _Seat:
    actor: Any
    node: str | None = None  # known once the mover has started
    checks: int = 0  # how many of the pool's checks it was sent
    load: int = 0

    def send(self, tasks: list[Task[Any]]) -> Any:
        return self.actor.run.remote(pickle.dumps(tasks))


class RayExecutor(Executor):
    name = "ray"

    def __init__(self, setup: Setup, workers: int | None = None) -> None:
        self._setup, self._asked = setup, workers
        self._seats: list[_Seat] = []
        self._starting: dict[Any, _Seat] = {}
        self._running: dict[Any, tuple[_Seat, Bundle]] = {}
        self._checks: list[Task[object]] = []
        self._failed_starts = 0
        self._connection = contextlib.ExitStack()
        try:
            self._connection.enter_context(cluster.connect())
            self._may_grow, self._patience = cluster.may_grow(), cluster.wait_seconds()
            self._request = sizing.size(cluster.nodes(), setup.memory, workers, self._may_grow)
            self._staffed_at = time.monotonic()
            self._survey()
        except BaseException:
            self.close()
            raise

    def run(self, tasks: Iterable[Task[T]]) -> Iterator[tuple[int, T]]:
        while self._running:  # left by a run that failed
            self._wait(discard=True)
        waiting, again, deaths = self._bundles(tasks), deque[Bundle](), Counter[int]()
        self._staffed_at = time.monotonic()
        while True:
            for seat in self._free_places():
                if (bundle := again.popleft() if again else next(waiting, None)) is None:
                    break
                seat.load += 1
                self._running[seat.send([task for _, task in bundle])] = (seat, bundle)
            if not self._running and not again:
                if (bundle := next(waiting, None)) is None:
                    return
                again.append(bundle)
            for bundle, results, failure in self._wait():
                positions = [position for position, _ in bundle]
                if failure is None:
                    yield from zip(positions, pickle.loads(results), strict=True)
                    continue
                if not isinstance(failure, _LOST):
                    raise failure
                deaths.update(positions)
                if deaths[positions[0]] >= MAX_DEATHS:
                    raise StorageError(
                        f"{MAX_DEATHS} movers died on the same unit. If the nodes are short of memory, lower "
                        f"--workers; then run the same command again. Ray says: {_gist(failure)}"
                    )
                again.extend([item] for item in bundle)

    def on_every_node(self, task: Task[T]) -> dict[str, T]:
        """Movers that start later run the task too, before any other: one that raises keeps a bad node out."""
        self._checks.append(task)
        results: dict[str, T] = {}
        grace = None
        self._staffed_at = time.monotonic()
        while True:
            seats = {seat.node: seat for seat in self._seats if seat.node and seat.node not in results}
            for node, reply in [(node, seat.send([task])) for node, seat in seats.items()]:
                result, failure = _outcome(reply)
                if failure is None:
                    results[node] = pickle.loads(result)[0]
                elif isinstance(failure, _LOST):
                    self._drop(seats[node])
                else:
                    raise failure
            if results:
                grace = grace or time.monotonic() + 10
                unseen = {node.id for node in self._nodes.values() if node.cpus} - self._request.avoided - set(results)
                if not (self._starting and unseen) or time.monotonic() > grace:
                    return {self._nodes[id].name if id in self._nodes else id: value for id, value in results.items()}
            self._wait(discard=True)

    def close(self) -> None:
        with self._connection:
            seats, self._seats = self._seats, []
            # A kill takes effect some time after it returns, so busy movers are asked to stop first.
            if stops := [seat.actor.stop.options(concurrency_group="control").remote() for seat in seats if seat.load]:
                ray.wait(stops, num_returns=len(stops), timeout=STOP_SECONDS)
            for seat in seats:
                ray.kill(seat.actor)
            self._running.clear()
            self._starting.clear()

    def _bundles(self, tasks: Iterable[Task[Any]]) -> Iterator[Bundle]:
        """Tasks whose number is not known go one at a time."""
        left = total = operator.length_hint(tasks)
        waiting = enumerate(tasks)
        while bundle := list(itertools.islice(waiting, bundle_size(left, total, self.workers))):
            left -= len(bundle)
            yield bundle

    def _free_places(self) -> Iterator[_Seat]:
        """Idle movers first, so that a short job still uses them all. One call waits in each, to be taken at once."""
        for load in range(self._setup.lanes + 1):
            yield from (seat for seat in self._seats if seat.node and seat.load == load)

    def _wait(self, discard: bool = False) -> list[tuple[Bundle, Any, BaseException | None]]:
        """The calls that ended within a moment, each with its results or its failure. Tends the pool meanwhile."""
        if time.monotonic() > self._surveyed_at + SURVEY_SECONDS or len(self._seats) < self._request.movers:
            self._survey()
        pending = [*self._starting, *self._running]
        if not pending:
            return []
        ray.wait(pending, timeout=SURVEY_SECONDS)
        ended = []
        for reply in ray.wait(pending, num_returns=len(pending), timeout=0)[0]:
            result, failure = _outcome(reply)
            if reply in self._starting:
                self._started(self._starting.pop(reply), result, failure)
                continue
            seat, bundle = self._running.pop(reply)
            seat.load -= 1
            if isinstance(failure, _LOST) and seat in self._seats:
                log.warning("A mover was lost; its units go to the others while it is replaced.")
                self._drop(seat)
            ended.append((bundle, result, failure))
        return [] if discard else ended

    def _started(self, seat: _Seat, node: str, failure: BaseException | None) -> None:
        if failure is None and seat.checks < len(self._checks):
            self._greet(seat)
        elif failure is None:
            if node not in self._nodes:
                self._survey()
            seat.node, self._failed_starts = node, 0
            if node in self._request.avoided:
                self._drop(seat)
        elif isinstance(failure, ReshardError):
            raise failure
        else:
            self._drop(seat)
            self._failed_starts += 1
            preempted = isinstance(failure, _LOST) and not getattr(failure, "actor_init_failed", False)
            if not preempted or self._failed_starts > MAX_DEATHS * self._request.movers:
                raise StorageError(
                    "A mover could not start. Install the same reshard on every node, or submit the job with "
                    f"--working-dir and a runtime environment. Ray says: {_gist(failure)}"
                )

    def _survey(self) -> None:
        """Ask for movers until the pool fits the cluster as it is now."""
        self._surveyed_at = now = time.monotonic()
        self._nodes = {node.id: node for node in cluster.nodes()}
        with contextlib.suppress(InputError):  # the cluster has shrunk, and its nodes may come back
            self._request = sizing.size(list(self._nodes.values()), self._setup.memory, self._asked, self._may_grow)
        self.workers = self._request.movers
        while len(self._seats) < self._request.movers:
            self._seats.append(seat := _Seat(self._new_mover()))
            self._greet(seat)
        if any(seat.node for seat in self._seats):
            self._staffed_at = now
        elif now - self._staffed_at > self._patience:
            free = ray.available_resources()
            raise StorageError(
                f"No mover has started in {self._patience:g} s. Each needs {self._request.cpus:g} CPU and "
                f"{self._setup.memory >> 20} MiB on one node, and the cluster has {free.get('CPU', 0):g} CPUs and "
                f"{int(free.get('memory', 0)) >> 20} MiB free. See `ray status`, then add nodes, lower "
                "--memory-per-worker or raise RESHARD_WAIT_SECONDS, and run the same command again."
            )

    def _new_mover(self) -> Any:
        avoided = ",".join(sorted(self._request.avoided))
        return _RemoteMover.options(
            max_concurrency=self._setup.lanes,
            num_cpus=self._request.cpus,
            memory=self._setup.memory,
            label_selector={"ray.io/node-id": f"!in({avoided})"} if avoided else None,
        ).remote(self._setup)

    def _greet(self, seat: _Seat) -> None:
        self._starting[seat.actor.start.remote(self._checks[seat.checks :])] = seat
        seat.checks = len(self._checks)

    def _drop(self, seat: _Seat) -> None:
        self._seats.remove(seat)
        ray.kill(seat.actor)


# Out of order, so that a stop never queues behind a call that waits for a lane.
_RemoteMover = ray.remote(
    concurrency_groups={"control": 1}, allow_out_of_order_execution=True, scheduling_strategy="SPREAD"
)(Mover)


def _outcome(reply: Any) -> tuple[Any, BaseException | None]:
    try:
        return ray.get(reply), None
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        return None, cause if isinstance(cause, ReshardError) else error


def _gist(failure: BaseException) -> str:
    return str(failure).strip().splitlines()[-1]
