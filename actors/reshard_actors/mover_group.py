"""Keep as many movers alive as the cluster has room for, as its nodes come and go."""

import dataclasses
import logging
import math
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reshard.checkout import importable
from reshard.errors import InputError, ReshardError, StorageError
from reshard.run.mover.worker import Setup, Task
from reshard_actors import cluster, sizing
from reshard_actors.logs import NodeEvents, WarningListener, autoscaler_text
from reshard_actors.mover import Mover

LOST = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.ObjectLostError)
MAX_FAILED_STARTS = 5  # in a row, for each mover
SURVEY_SECONDS = 1.0
LAG_SECONDS = 0.5  # Ray's count of free resources trails the truth by a few tenths of a second
STOP_SECONDS = 10.0
Demand = tuple[float, frozenset[str]] | None  # a mover's CPUs and the nodes that it avoids; None: it uses the caller's
log = logging.getLogger("reshard")


@dataclass(eq=False)
class MoverHandle:
    actor: Any
    demand: Demand
    node: str | None = None  # known once the mover has started
    start_call: Any = None  # the last call that it had to answer before it got work
    checks: int = 0  # how many of the group's checks it was sent
    load: int = 0


class MoverGroup:
    def __init__(self, setup: Setup, workers: int | None) -> None:
        self.movers: list[MoverHandle] = []
        self.size = 0  # of `movers`, at the last survey
        self.starting: dict[Any, MoverHandle] = {}
        self.checks: list[Task[object]] = []  # that a mover must pass before it gets work
        self.events = NodeEvents()
        self._setup, self._asked = setup, workers
        self._timeout = cluster.wait_seconds()
        self._state = sizing.ClusterState((), cluster.may_grow(), cluster.possible_nodes(), caller=cluster.caller())
        self._failed_starts, self._had_movers = 0, False
        self._survey_due = self._changed_at = -math.inf
        self._had_movers_at = time.monotonic()
        self._survey()
        self._request = sizing.size(self._state, setup.memory, workers)
        if workers and (most := self._request.movers + self._request.on_caller) < workers:
            log.warning("Asking for %d movers, not %d: the cluster's CPU nodes can hold no more.", most, workers)
        self._warnings = WarningListener()

    def expected_nodes(self) -> set[str]:
        """Where movers that are still starting may turn up."""
        nodes = self._state.nodes if self.starting else ()
        return {node.id for node in nodes if node.cpus and not node.reserved} - self._request.avoided

    def begin_waiting(self) -> None:
        """Time that the driver spent on other things does not count against the cluster."""
        self._had_movers_at = time.monotonic()

    def rescale(self) -> None:
        """Ask for movers until the group fits the cluster as it is now."""
        if time.monotonic() < self._survey_due:
            return
        self._survey_due = time.monotonic() + SURVEY_SECONDS
        settled = self._survey()
        try:
            request = sizing.size(self._state, self._setup.memory, self._asked)
        except InputError:  # the cluster has shrunk, and its nodes may come back
            request = self._request
        if not settled and self._asked is None:  # a new node may have been launched for somebody else
            request = dataclasses.replace(request, movers=min(request.movers, self._request.movers))
        self._request = request
        self._fill(request.movers, (request.cpus, request.avoided))
        self._fill(request.on_caller, None)
        self.size = len(self.movers)
        self._check_timeout()

    def started(self, reply: Any) -> None:
        """Take the answer to one of the calls in `starting`."""
        if (mover := self.starting.pop(reply, None)) is None:
            return
        node, failure = outcome(reply)
        if failure is None and mover.checks < len(self.checks):
            self._start(mover)
        elif failure is None:
            mover.node, self._failed_starts, self._changed_at = node, 0, time.monotonic()
            self.events.answered(node)
            if mover.demand and node in self._request.avoided:
                self._drop(mover)
            elif all(node != known.id for known in self._state.nodes):
                self._survey()
        elif isinstance(failure, ReshardError):
            raise failure
        else:
            self._drop(mover)
            self._failed_starts += 1
            preempted = isinstance(failure, LOST) and not getattr(failure, "actor_init_failed", False)
            if not preempted or self._failed_starts > MAX_FAILED_STARTS * (len(self.movers) + 1):
                raise StorageError(
                    "A mover could not start. Install the same reshard on every node, or submit the job with "
                    f"--working-dir and a runtime environment. Ray says: {last_line(failure)}"
                )

    def lose(self, mover: MoverHandle, cause: str) -> None:
        if mover.node and mover in self.movers:
            self.events.lost(mover.node, cause)
            self._drop(mover)
            self._survey_due = max(self._survey_due, time.monotonic() + LAG_SECONDS)  # its CPU still looks busy

    def close(self) -> None:
        # A kill takes effect some time after it returns, so busy movers are asked to stop first.
        if stops := [mover.actor.stop.remote() for mover in self.movers if mover.load]:
            ray.wait(stops, num_returns=len(stops), timeout=STOP_SECONDS)
        self._warnings.close()
        try:
            if self.events.losses:
                self._survey()
                self.events.close()
        finally:
            while self.movers:
                ray.kill(self.movers.pop().actor)
            self.starting.clear()

    def _survey(self) -> bool:
        """See the nodes. Returns whether what is free could be seen too: a starting mover holds a CPU, but where?"""
        alive = {node.id: node for node in cluster.nodes()}
        for mover in [mover for mover in self.movers if mover.node and mover.node not in alive]:
            self.lose(mover, "its node is dead")
        self.events.surveyed(alive)
        self._state = dataclasses.replace(self._state, nodes=list(alive.values()))
        if self.starting or time.monotonic() < self._changed_at + LAG_SECONDS:
            return False
        free = {id: [left.get("CPU", 0), left.get("memory", 0)] for id, left in cluster.free_resources().items()}
        for mover in self.movers:
            if mover.demand and mover.node in free:  # ours count as free
                free[mover.node][0] += mover.demand[0]
                free[mover.node][1] += self._setup.memory
        self._state = dataclasses.replace(self._state, free={id: (round(c, 4), m) for id, (c, m) in free.items()})
        return True

    def _fill(self, count: int, demand: Demand) -> None:
        """Movers that have started are kept. Others are withdrawn if they are too many, or their demand is outdated."""
        movers = [mover for mover in self.movers if (mover.demand is None) == (demand is None)]
        have = len(movers)
        for mover in reversed(movers):
            if not mover.node and (have > count or mover.demand != demand):
                self._drop(mover)
                have -= 1
        for _ in range(count - have):
            self._add(demand)

    def _check_timeout(self) -> None:
        started, now = sum(1 for mover in self.movers if mover.node), time.monotonic()
        if self._had_movers and not started:
            self.events.reset_wait()
        if started or self._had_movers:
            self._had_movers_at = now
        self._had_movers = started > 0
        needs = f"{self._request.cpus:g} CPU and {self._setup.memory >> 20} MiB"
        no_room = not started and not sizing.has_room(self._state, self._request, self._setup.memory)
        self.events.waiting(started, len(self.movers), needs, self._timeout, no_room)
        if now - self._had_movers_at > self._timeout:
            free = ray.available_resources()
            raise StorageError(
                f"No mover has started in {self._timeout:g} s. Each needs {needs} on one node, and the cluster has "
                f"{free.get('CPU', 0):g} CPUs and {int(free.get('memory', 0)) >> 20} MiB free{autoscaler_text()}. "
                "See `ray status`, then add nodes, lower --memory-per-worker or raise RESHARD_WAIT_SECONDS, and run "
                "the same command again."
            )

    def _add(self, demand: Demand) -> None:
        if demand is None and (caller := self._state.caller):
            place = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(caller.node, soft=False)}
        else:
            request = self._request
            place = {"num_cpus": request.cpus, "memory": self._setup.memory, "label_selector": request.selector}
        actor = _RemoteMover.options(max_concurrency=self._setup.lanes, **place).remote(self._setup)
        self.movers.append(mover := MoverHandle(actor, demand))
        self._start(mover)
        self._warnings.listen(mover.actor, lambda: self.events.name(mover.node))

    def _start(self, mover: MoverHandle) -> None:
        mover.start_call = mover.actor.start.remote(self.checks[mover.checks :])
        self.starting[mover.start_call] = mover
        mover.checks = len(self.checks)

    def _drop(self, mover: MoverHandle) -> None:
        self.movers.remove(mover)
        self.starting.pop(mover.start_call, None)
        ray.kill(mover.actor)


# Out of order, so that a stop never queues behind a call that waits for a lane.
_RemoteMover = ray.remote(
    concurrency_groups={"control": 1, "warnings": 1}, allow_out_of_order_execution=True, scheduling_strategy="SPREAD"
)(importable(Mover))


def outcome(reply: Any) -> tuple[Any, BaseException | None]:
    try:
        return ray.get(reply), None
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        return None, cause if isinstance(cause, ReshardError) else error


def last_line(failure: BaseException) -> str:
    return str(failure).strip().splitlines()[-1]
