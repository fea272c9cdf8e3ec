"""What the driver's log says of the cluster: the wait for nodes, those that join or are lost, and movers' warnings."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from reshard_actors import cluster
from reshard_actors.cluster import Node

FIRST_SECONDS = 10.0  # movers on free CPUs start sooner than this
WAITING_SECONDS = 30.0  # between lines while there is no mover
SHORT_SECONDS = 120.0  # between lines while there are some
SURE_SECONDS = 60.0  # Ray takes less than this to call a node dead
QUIET_SECONDS = 30.0  # between two warnings of one kind
GATHER_SECONDS = 1.0
Message = tuple[Hashable, int, str]  # its kind, level and text
log = logging.getLogger("reshard")


@dataclass
class _Loss:
    at: float
    cause: str
    movers: int = 0


class NodeEvents:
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
        for id, loss in list(self.losses.items()):
            if id not in alive:
                del self.losses[id]
                movers = counted(loss.movers, "mover")
                log.warning("Lost %s, with %s; their units go to other movers.", self.name(id), movers)
            elif time.monotonic() > loss.at + SURE_SECONDS:
                self._lost_movers(id)

    def lost(self, node: str, cause: str) -> None:
        """A mover has died. The line waits until it is known whether its node has too."""
        self.last_cause = cause
        self.losses.setdefault(node, _Loss(time.monotonic(), cause)).movers += 1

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
        log.info("%s%s.", state, autoscaler_text())

    def reset_wait(self) -> None:
        """The last mover has gone, so a wait with a limit begins."""
        self._short_since = None

    def _lost_movers(self, node: str) -> None:
        loss = self.losses.pop(node)
        movers = counted(loss.movers, "mover")
        log.warning("Lost %s on %s; their units go to other movers. Ray says: %s", movers, self.name(node), loss.cause)


class _Throttle:
    def __init__(self) -> None:
        self._said: dict[Hashable, float] = {}

    def allows(self, kind: Hashable) -> bool:
        if (now := time.monotonic()) < self._said.get(kind, -math.inf) + QUIET_SECONDS:
            return False
        self._said[kind] = now
        return True


class WarningQueue(logging.Handler):
    """The mover's end. Warnings from one line of code are of one kind, whatever file or number they name."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._throttle = _Throttle()
        self._messages = queue.SimpleQueue[Message]()

    def emit(self, record: logging.LogRecord) -> None:
        if self._throttle.allows(kind := (record.module, record.lineno)):
            self._messages.put((kind, record.levelno, record.getMessage()))

    def take(self) -> Message:
        return self._messages.get()

    def taken(self) -> list[Message]:
        return [self._messages.get() for _ in range(self._messages.qsize())]


class WarningListener:
    """The driver's end: about one line for each burst. Its thread runs even while the driver is stuck on the store.

    Each node holds one call open until it has something to say, so a quiet cluster costs no traffic.
    """

    def __init__(self) -> None:
        self._calls: dict[Any, tuple[Any, str]] = {}
        self._throttle = _Throttle()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="reshard-warnings", daemon=True)
        self._thread.start()

    def listen(self, supervisor: Any, place: str) -> None:
        self._calls[supervisor.warnings.remote()] = (supervisor, place)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._calls.clear()

    def _run(self) -> None:
        while not self._closing.wait(GATHER_SECONDS):
            self._gather()
        self._gather()

    def _gather(self) -> None:
        heard: dict[Hashable, list[tuple[int, str, str]]] = defaultdict(list)
        calls = list(self._calls)
        for reply in ray.wait(calls, num_returns=len(calls), timeout=0)[0] if calls else ():
            supervisor, place = self._calls.pop(reply)
            with contextlib.suppress(ray.exceptions.RayError):  # the pool reports the dead
                for kind, level, text in ray.get(reply):
                    heard[kind].append((level, text, place))
                self.listen(supervisor, place)
        for kind, [(level, text, where), *others] in heard.items():
            if self._throttle.allows(kind):
                log.log(level, "On %s%s: %s", where, f" ({len(others) + 1} movers in all)" if others else "", text)


def autoscaler_text() -> str:
    """A clause on what the autoscaler is doing, or nothing."""
    starting, failed = cluster.launches()
    doing = [f"is starting {counted(count, 'node')} of type {kind}" for kind, count in Counter(starting).items()]
    if failed:
        doing.append(f"has failed to launch type {', '.join(sorted(set(failed)))} (its log says why)")
    return f"; the autoscaler {', and '.join(doing)}" if doing else ""


def counted(count: float, thing: str) -> str:
    return f"{count:g} {thing}{'s' * (count != 1)}"
