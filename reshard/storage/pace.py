"""Space out a process's requests to a store that sheds load, and speed up again as it takes them."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable

RECENT = 16  # requests from which the present rate is measured
CALM = 40  # backoffs without a throttle, after which there is no limit


class Pace:
    """A limit on the requests that start in a second. There is none until the store throttles one.

    A request that passes adds a step to the limit, and a throttle takes two away. So the limit settles where the store
    takes two requests in three, however many processes share it, and grows exponentially once it takes more.
    """

    def __init__(self, backoff: float) -> None:
        self.passes = 0  # requests that the store has taken
        self._step = 1 / (2 * backoff)  # requests a second, which is also the lowest limit
        self._calm_seconds = CALM * backoff
        self._limit = math.inf
        self._throttled_at = -math.inf
        self._starts = deque[float](maxlen=RECENT)
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()

    def wait_for_turn(self, pause: Callable[[float], None]) -> None:
        """Return when the next request may start."""
        # One thread waits at a time, so that none books a distant turn while the limit is at its lowest.
        with self._turnstile:
            if self._limit < math.inf:
                early = self._starts[-1] + 1 / self._limit - time.monotonic()
                if early > 0:
                    pause(early)
            with self._lock:
                self._starts.append(time.monotonic())

    def passed(self) -> None:
        with self._lock:
            self.passes += 1
            self._limit += self._step
            if time.monotonic() - self._throttled_at > self._calm_seconds:
                self._limit = math.inf

    def throttled(self) -> None:
        with self._lock:
            now = time.monotonic()
            self._throttled_at = now
            rate = len(self._starts) / max(now - self._starts[0], 1e-3)
            # A limit far above the real rate would take many throttles to bring down.
            limit = min(self._limit, 2 * rate)
            self._limit = max(limit - 2 * self._step, self._step)
