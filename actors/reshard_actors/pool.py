"""The executor that hands ranges of tasks to each node's supervisor, and a dead node's to the others."""

import contextlib
import itertools
import math
import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ray

from reshard.errors import StorageError
from reshard.run.executor import Backlog, Executor, Series
from reshard.run.mover.worker import Setup, Task
from reshard_actors import cluster
from reshard_actors.fleet import LAG_SECONDS, Fleet, Member
from reshard_actors.messages import Item, NodeReport, Order, as_ranges, pack

T = TypeVar("T")
MAX_DEATHS = 5  # of the movers that held one task; more than bad luck explains
AHEAD_SECONDS = 2.0  # of work that a node holds, at its own pace
LATE_SECONDS = 10.0  # that a check waits for other nodes, once one has movers


@dataclass
class _Load:
    """What the driver has handed to one node."""

    unfinished: set[Item] = field(default_factory=set)
    known: set[int] = field(default_factory=set)  # the series that the node has
    pace: float = 0  # tasks a second
    heard_at: float = field(default_factory=time.monotonic)


class RayExecutor(Executor):
    def __init__(self, setup: Setup, workers: int | None = None) -> None:
        self._lanes = setup.lanes
        self._loads = defaultdict[Member, _Load](_Load)
        self._keys: dict[Series, int] = {}  # of the run in progress
        self._numbering = itertools.count()
        self._packed: dict[int, Any] = {}
        with contextlib.ExitStack() as opened:
            if ray.is_initialized():  # its next user, often reshard again, must see the movers' CPUs as free
                opened.callback(time.sleep, LAG_SECONDS)
            opened.enter_context(cluster.connect())
            self._fleet = Fleet(setup, workers)
            opened.callback(self._fleet.close)
            opened.callback(self._packed.clear)
            self._fleet.rescale()
            self.workers = self._fleet.size
            self._opened = opened.pop_all()

    def work(self, backlog: Backlog) -> Iterator[tuple[Series, list[int], Any]]:
        self._settle()
        deaths = Counter[Item]()
        self._fleet.begin_waiting()
        while backlog or any(load.unfinished for load in self._loads.values()):
            self._hand_out(backlog)
            for report in self._wait():
                series_by_key = {key: series for series, key in self._keys.items()}
                for key, finished in report.done.items():
                    yield series_by_key[key], finished.numbers, pickle.loads(finished.total)
                for failure in report.failures.values():
                    raise failure
                deaths.update(report.lost)
                if any(deaths[item] >= MAX_DEATHS for item in report.lost):
                    raise StorageError(
                        f"{MAX_DEATHS} movers died on the same unit. If the nodes are short of memory, lower "
                        f"--workers; then run the same command again. Ray says: {self._fleet.events.last_cause}"
                    )
                again = sorted(report.lost + report.returned, reverse=True)
                backlog.extendleft((series_by_key[key], number) for key, number in again)

    def use(self, setup: Setup) -> None:
        self._settle()
        self._fleet.use(setup)

    def on_every_node(self, task: Task[T]) -> dict[str, T]:
        """Nodes that join later run the task too, before any other: one that raises keeps a bad node out."""
        self._settle()
        fleet = self._fleet
        deadline = math.inf
        place = fleet.require(task)
        fleet.begin_waiting()
        while True:
            self._wait()
            passed = [member for member in fleet.members.values() if member.ready]
            if any(member.report.started for member in passed):
                deadline = min(deadline, time.monotonic() + LATE_SECONDS)
                if len(passed) == len(fleet.members) or time.monotonic() > deadline:
                    return {fleet.events.name(member.node): member.checked[place] for member in passed}

    def close(self) -> None:
        self._opened.close()

    def _hand_out(self, backlog: Backlog) -> None:
        """Each node is kept ahead of its movers, but never past its share of what is left, so that all end together."""
        members = [member for member in self._fleet.members.values() if member.ready and member.report.started]
        left = len(backlog) + sum(len(load.unfinished) for load in self._loads.values())
        started = sum(member.report.started for member in members)
        asked = sum(member.asked for member in self._fleet.members.values())
        for member in members:
            if not backlog:
                return
            load = self._loads[member]
            movers = member.report.started
            ahead = max(2 * (self._lanes + 1) * movers, int(AHEAD_SECONDS * load.pace))
            wanted = min(ahead, share(left, movers, started, asked, self._lanes))
            if len(load.unfinished) > wanted * 3 // 4:  # a call would carry next to nothing
                continue
            taken = defaultdict[Series, list[int]](list)
            for _ in range(min(wanted - len(load.unfinished), len(backlog))):
                series, number = backlog.popleft()
                taken[series].append(number)
            orders = [self._order(load, series, numbers) for series, numbers in taken.items()]
            self._fleet.send(member, "order", orders)

    def _order(self, load: _Load, series: Series, numbers: list[int]) -> Order:
        """An order for these tasks. It brings the series too, unless the node has that."""
        if series not in self._keys:
            self._keys[series] = next(self._numbering)
        key = self._keys[series]
        load.unfinished.update((key, number) for number in numbers)
        part = series.only(numbers)
        if part is not series:
            return Order(key, pack(part), as_ranges(numbers))
        if key not in self._packed:
            self._packed[key] = ray.put(pack(series))
        packed = None if key in load.known else self._packed[key]
        load.known.add(key)
        return Order(key, packed, as_ranges(numbers))

    def _wait(self) -> list[NodeReport]:
        reports = []
        for member, report in self._fleet.wait():
            load = self._loads[member]
            now = time.monotonic()
            if report is None:
                reports.append(NodeReport(lost=[*self._loads.pop(member).unfinished]))
                continue
            done: list[Item] = []
            for key, finished in report.done.items():
                done += [(key, number) for number in finished.numbers]
            load.unfinished.difference_update(done, report.lost, report.returned)
            load.pace = len(done) / max(now - load.heard_at, 0.01)
            load.heard_at = now
            reports.append(report)
        self.workers = self._fleet.size
        return reports

    def _settle(self) -> None:
        """Wait for what a run that failed, or was left, still has running."""
        for member, load in self._loads.items():
            if load.unfinished:
                self._fleet.send(member, "drop", [*self._keys.values()])
        while any(load.unfinished for load in self._loads.values()):
            self._wait()
        self._keys.clear()
        self._packed.clear()


def share(tasks: int, movers: int, started: int, asked: int, lanes: int) -> int:
    """How many of the tasks fall to a node with this many movers.

    Those still starting elsewhere have their share too, but no lane idles for their sake.
    """
    once_all_start = math.ceil(tasks * movers / asked)
    among_started = math.ceil(tasks * movers / started)
    return min(max(once_all_start, lanes * movers), among_started)
