"""What the driver's log says of the cluster: the wait for nodes, those that join or are lost, and movers' warnings."""

import logging
import math
import queue
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from reshard_actors.cluster import Node

FIRST_SECONDS = 10.0  # movers on free CPUs start sooner than this
WAITING_SECONDS = 30.0  # between lines while there is no mover
SHORT_SECONDS = 120.0  # between lines while there are some
SURE_SECONDS = 60.0  # Ray takes less than this to call a node dead
QUIET_SECONDS = 30.0  # between two warnings of one kind
GATHER_SECONDS = 1.0  # for the other nodes to report the same warning
log = logging.getLogger("reshard")


@dataclass
class _Loss:
    at: float
    cause: str
    movers: int = 0


class NodeEvents:
    """Logs the nodes that join, the movers and nodes that are lost, and the wait for more."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # of every node seen, dead or alive
        self.losses: dict[str, _Loss] = {}
        self._short_since: float | None = None
        self._due = 0.0
        self.last_cause = ""

    def name(self, node: str) -> str:
        return self._names[node]

    def surveyed(self, alive: Mapping[str, Node]) -> None:
        first = not self._names
        for node in alive.values():
            if node.id not in self._names and not first:
                gpus = f" and {counted(node.gpus, 'GPU')}" if node.gpus else ""
                log.info("%s has joined, with %s%s.", node.name, counted(node.cpus, "CPU"), gpus)
            self._names[node.id] = node.name
        for node_id, loss in list(self.losses.items()):
            if node_id not in alive:
                del self.losses[node_id]
                movers = counted(loss.movers, "mover")
                log.warning("Lost %s, with %s; their units go to other movers.", self.name(node_id), movers)
            elif time.monotonic() > loss.at + SURE_SECONDS:
                self._lost_movers(node_id)

    def lost(self, node: str, cause: str) -> None:
        """A mover has died. The line waits until it is known whether its node has too."""
        self.last_cause = cause
        loss = self.losses.setdefault(node, _Loss(time.monotonic(), cause))
        loss.movers += 1

    def answered(self, node: str) -> None:
        """A mover there has answered. An answer may have been under way for a moment."""
        if node in self.losses and time.monotonic() > self.losses[node].at + 1:
            self._lost_movers(node)

    def close(self) -> None:
        for node in list(self.losses):
            self._lost_movers(node)

    def waiting(self, started: int, asked: int, needs: str, timeout: float, no_room: bool) -> None:
        """Say now and then what is being waited for: at once, if the cluster has no room for any mover."""
        now = time.monotonic()
        if started == asked:
            self._short_since = None
            return
        if self._short_since is None:
            self._short_since = now
            self._due = now + (0 if no_room else FIRST_SECONDS)
        if now < self._due:
            return
        self._due = now + (SHORT_SECONDS if started else WAITING_SECONDS)
        waited = f"{now - self._short_since:.0f} s so far"
        if started:
            state = f"Working with {started} of {asked} movers, and waiting for {needs} for each of the rest: {waited}"
        else:
            state = f"Waiting for {needs} on one node, to start {counted(asked, 'mover')}: {waited}"
            state += f", {timeout:g} s at most"
        log.info("%s.", state)

    def reset_wait(self) -> None:
        """The last mover has gone, so a wait with a limit begins."""
        self._short_since = None

    def _lost_movers(self, node: str) -> None:
        loss = self.losses.pop(node)
        movers = counted(loss.movers, "mover")
        log.warning("Lost %s on %s; their units go to other movers. Ray says: %s", movers, self.name(node), loss.cause)


class Message(NamedTuple):
    """A warning that was logged on a node."""

    kind: Hashable  # those from one line of code are of one kind, whatever file or number they name
    level: int
    text: str


class _Throttle:
    def __init__(self) -> None:
        self._said_at: dict[Hashable, float] = {}

    def allows(self, kind: Hashable) -> bool:
        now = time.monotonic()
        if now < self._said_at.get(kind, -math.inf) + QUIET_SECONDS:
            return False
        self._said_at[kind] = now
        return True


class WarningQueue(logging.Handler):
    """Keeps an actor's warnings until they are sent to the driver."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._throttle = _Throttle()
        self._messages = queue.SimpleQueue[Message]()

    def capture(self) -> None:
        """Take this process's warnings."""
        log.addHandler(self)
        log.propagate = False  # or a driver that shows its workers' output shows every copy

    def emit(self, record: logging.LogRecord) -> None:
        kind = record.module, record.lineno
        if self._throttle.allows(kind):
            self._messages.put(Message(kind, record.levelno, record.getMessage()))

    def wait_for_one(self) -> Message:
        return self._messages.get()

    def take_all(self) -> list[Message]:
        return [self._messages.get() for _ in range(self._messages.qsize())]


@dataclass
class _Burst:
    first: Message
    place: str
    began_at: float
    movers: int = 0


class WarningBursts:
    """Logs the nodes' warnings on the driver: one line for each burst, however many movers meet the same trouble."""

    def __init__(self) -> None:
        self._bursts: dict[Hashable, _Burst] = {}
        self._throttle = _Throttle()

    def hear(self, message: Message, place: str) -> None:
        burst = self._bursts.setdefault(message.kind, _Burst(message, place, time.monotonic()))
        burst.movers += 1

    def log_older_than(self, seconds: float) -> None:
        for kind, burst in list(self._bursts.items()):
            if time.monotonic() < burst.began_at + seconds:
                continue
            del self._bursts[kind]
            if self._throttle.allows(kind):
                in_all = f" ({burst.movers} movers in all)" if burst.movers > 1 else ""
                log.log(burst.first.level, "On %s%s: %s", burst.place, in_all, burst.first.text)


def counted(count: float, thing: str) -> str:
    plural = "" if count == 1 else "s"
    return f"{count:g} {thing}{plural}"
