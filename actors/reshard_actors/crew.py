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
from reshard_actors.mover import Mover
from reshard_actors.news import News, autoscaler_text
from reshard_actors.relay import Relay

LOST = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.ObjectLostError)
MAX_FAILED_STARTS = 5  # in a row, for each mover
SURVEY_SECONDS = 1.0
LAG_SECONDS = 0.5  # Ray's count of free resources trails the truth by a few tenths of a second
STOP_SECONDS = 10.0
Terms = tuple[float, frozenset[str]] | None  # the CPUs that a mover holds and the nodes that it avoids; None: a guest
log = logging.getLogger("reshard")


@dataclass(eq=False)
class Seat:
    actor: Any
    terms: Terms
    node: str | None = None  # known once the mover has started
    greeting: Any = None  # the last call that it had to answer before it got work
    checks: int = 0  # how many of the crew's checks it was sent
    load: int = 0


class Crew:
    def __init__(self, setup: Setup, workers: int | None) -> None:
        self.seats: list[Seat] = []
        self.size = 0  # of `seats`, at the last survey
        self.starting: dict[Any, Seat] = {}
        self.checks: list[Task[object]] = []  # that a mover must pass before it gets work
        self.news = News()
        self._setup, self._asked = setup, workers
        self._patience = cluster.wait_seconds()
        self._offer = sizing.Offer((), cluster.may_grow(), cluster.possible_nodes(), caller=cluster.caller())
        self._failed_starts, self._staffed = 0, False
        self._survey_due = self._changed_at = -math.inf
        self._staffed_at = time.monotonic()
        self._look()
        self._request = sizing.size(self._offer, setup.memory, workers)
        if workers and (most := self._request.movers + self._request.guests) < workers:
            log.warning("Asking for %d movers, not %d: the cluster's CPU nodes can hold no more.", most, workers)
        self._relay = Relay()

    def expected_nodes(self) -> set[str]:
        """Where movers that are still starting may turn up."""
        nodes = self._offer.nodes if self.starting else ()
        return {node.id for node in nodes if node.cpus and not node.reserved} - self._request.avoided

    def begin_waiting(self) -> None:
        """Time that the driver spent on other things does not count against the cluster."""
        self._staffed_at = time.monotonic()

    def tend(self) -> None:
        """Ask for movers until the crew fits the cluster as it is now."""
        if time.monotonic() < self._survey_due:
            return
        self._survey_due = time.monotonic() + SURVEY_SECONDS
        settled = self._look()
        try:
            request = sizing.size(self._offer, self._setup.memory, self._asked)
        except InputError:  # the cluster has shrunk, and its nodes may come back
            request = self._request
        if not settled and self._asked is None:  # a new node may have been launched for somebody else
            request = dataclasses.replace(request, movers=min(request.movers, self._request.movers))
        self._request = request
        self._fill(request.movers, (request.cpus, request.avoided))
        self._fill(request.guests, None)
        self.size = len(self.seats)
        self._watch()

    def started(self, reply: Any) -> None:
        """Take the answer to one of the calls in `starting`."""
        if (seat := self.starting.pop(reply, None)) is None:
            return
        node, failure = outcome(reply)
        if failure is None and seat.checks < len(self.checks):
            self._greet(seat)
        elif failure is None:
            seat.node, self._failed_starts, self._changed_at = node, 0, time.monotonic()
            self.news.heard(node)
            if seat.terms and node in self._request.avoided:
                self._drop(seat)
            elif all(node != known.id for known in self._offer.nodes):
                self._look()
        elif isinstance(failure, ReshardError):
            raise failure
        else:
            self._drop(seat)
            self._failed_starts += 1
            preempted = isinstance(failure, LOST) and not getattr(failure, "actor_init_failed", False)
            if not preempted or self._failed_starts > MAX_FAILED_STARTS * (len(self.seats) + 1):
                raise StorageError(
                    "A mover could not start. Install the same reshard on every node, or submit the job with "
                    f"--working-dir and a runtime environment. Ray says: {gist(failure)}"
                )

    def lose(self, seat: Seat, cause: str) -> None:
        if seat.node and seat in self.seats:
            self.news.lost(seat.node, cause)
            self._drop(seat)
            self._survey_due = max(self._survey_due, time.monotonic() + LAG_SECONDS)  # its CPU still looks busy

    def close(self) -> None:
        # A kill takes effect some time after it returns, so busy movers are asked to stop first.
        if stops := [seat.actor.stop.remote() for seat in self.seats if seat.load]:
            ray.wait(stops, num_returns=len(stops), timeout=STOP_SECONDS)
        self._relay.close()
        try:
            if self.news.losses:
                self._look()
                self.news.close()
        finally:
            while self.seats:
                ray.kill(self.seats.pop().actor)
            self.starting.clear()

    def _look(self) -> bool:
        """See the nodes. Returns whether what is free could be seen too: a starting mover holds a CPU, but where?"""
        alive = {node.id: node for node in cluster.nodes()}
        for seat in [seat for seat in self.seats if seat.node and seat.node not in alive]:
            self.lose(seat, "its node is dead")
        self.news.surveyed(alive)
        self._offer = dataclasses.replace(self._offer, nodes=list(alive.values()))
        if self.starting or time.monotonic() < self._changed_at + LAG_SECONDS:
            return False
        free = {id: [left.get("CPU", 0), left.get("memory", 0)] for id, left in cluster.free_resources().items()}
        for seat in self.seats:
            if seat.terms and seat.node in free:  # ours count as free
                free[seat.node][0] += seat.terms[0]
                free[seat.node][1] += self._setup.memory
        self._offer = dataclasses.replace(self._offer, free={id: (round(c, 4), m) for id, (c, m) in free.items()})
        return True

    def _fill(self, count: int, terms: Terms) -> None:
        """Movers that have started are kept. Others are withdrawn if they are too many, or wait on outdated terms."""
        seats = [seat for seat in self.seats if (seat.terms is None) == (terms is None)]
        have = len(seats)
        for seat in reversed(seats):
            if not seat.node and (have > count or seat.terms != terms):
                self._drop(seat)
                have -= 1
        for _ in range(count - have):
            self._add(terms)

    def _watch(self) -> None:
        started, now = sum(1 for seat in self.seats if seat.node), time.monotonic()
        if self._staffed and not started:
            self.news.unstaffed()
        if started or self._staffed:
            self._staffed_at = now
        self._staffed = started > 0
        needs = f"{self._request.cpus:g} CPU and {self._setup.memory >> 20} MiB"
        no_room = not started and not sizing.has_room(self._offer, self._request, self._setup.memory)
        self.news.staffed(started, len(self.seats), needs, self._patience, no_room)
        if now - self._staffed_at > self._patience:
            free = ray.available_resources()
            raise StorageError(
                f"No mover has started in {self._patience:g} s. Each needs {needs} on one node, and the cluster has "
                f"{free.get('CPU', 0):g} CPUs and {int(free.get('memory', 0)) >> 20} MiB free{autoscaler_text()}. "
                "See `ray status`, then add nodes, lower --memory-per-worker or raise RESHARD_WAIT_SECONDS, and run "
                "the same command again."
            )

    def _add(self, terms: Terms) -> None:
        if terms is None and (caller := self._offer.caller):
            place = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(caller.node, soft=False)}
        else:
            request = self._request
            place = {"num_cpus": request.cpus, "memory": self._setup.memory, "label_selector": request.selector}
        seat = Seat(_RemoteMover.options(max_concurrency=self._setup.lanes, **place).remote(self._setup), terms)
        self.seats.append(seat)
        self._greet(seat)
        self._relay.listen(seat.actor, lambda: self.news.name(seat.node))

    def _greet(self, seat: Seat) -> None:
        seat.greeting = seat.actor.start.remote(self.checks[seat.checks :])
        self.starting[seat.greeting] = seat
        seat.checks = len(self.checks)

    def _drop(self, seat: Seat) -> None:
        self.seats.remove(seat)
        self.starting.pop(seat.greeting, None)
        ray.kill(seat.actor)


# Out of order, so that a stop never queues behind a call that waits for a lane.
_RemoteMover = ray.remote(
    concurrency_groups={"control": 1, "relay": 1}, allow_out_of_order_execution=True, scheduling_strategy="SPREAD"
)(importable(Mover))


def outcome(reply: Any) -> tuple[Any, BaseException | None]:
    try:
        return ray.get(reply), None
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        return None, cause if isinstance(cause, ReshardError) else error


def gist(failure: BaseException) -> str:
    return str(failure).strip().splitlines()[-1]
