"""Carry the warnings that movers log to the driver's logger, about one line for each burst.

Each mover holds one call open until it has something to say, so a quiet cluster costs no traffic.
"""

import contextlib
import logging
import math
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import ray

QUIET_SECONDS = 30.0  # between two warnings of one kind
GATHER_SECONDS = 1.0
Notice = tuple[Hashable, int, str]  # its kind, level and text
log = logging.getLogger("reshard")


class _Quiet:
    def __init__(self) -> None:
        self._said: dict[Hashable, float] = {}

    def allows(self, kind: Hashable) -> bool:
        if (now := time.monotonic()) < self._said.get(kind, -math.inf) + QUIET_SECONDS:
            return False
        self._said[kind] = now
        return True


class Outbox(logging.Handler):
    """The mover's end. Warnings from one line of code are of one kind, whatever file or number they name."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._quiet = _Quiet()
        self._notices = queue.SimpleQueue[Notice]()

    def emit(self, record: logging.LogRecord) -> None:
        if self._quiet.allows(kind := (record.module, record.lineno)):
            self._notices.put((kind, record.levelno, record.getMessage()))

    def take(self) -> Notice:
        return self._notices.get()


class Relay:
    """The driver's end. It has a thread of its own, since the driver may be stuck on the same store."""

    def __init__(self) -> None:
        self._calls: dict[Any, tuple[Any, Callable[[], str]]] = {}
        self._quiet = _Quiet()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="reshard-relay", daemon=True)
        self._thread.start()

    def listen(self, mover: Any, place: Callable[[], str]) -> None:
        self._calls[mover.warning.remote()] = (mover, place)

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
            mover, place = self._calls.pop(reply)
            with contextlib.suppress(ray.exceptions.RayError):  # the pool reports the dead
                kind, level, text = ray.get(reply)
                heard[kind].append((level, text, place()))
                self.listen(mover, place)
        for kind, [(level, text, where), *others] in heard.items():
            if self._quiet.allows(kind):
                log.log(level, "On %s%s: %s", where, f" ({len(others) + 1} movers in all)" if others else "", text)
