"""Try a request again when the fault may pass, and tell the operator when that happens often."""

import logging
import math
import random
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from reshard.errors import InputError, StorageError
from reshard.storage.pace import Pace

T = TypeVar("T")
MAX_BACKOFF = 20.0
MAX_RATE_LIMIT_WAIT = 3600.0  # seconds that one request waits for a rate limit, in all
THROTTLES = 30  # in a row for each of the attempts, while no request passes: an hour or more, by default
BURST = 3  # retries that are worth a warning
QUIET_SECONDS = 60.0  # between warnings
log = logging.getLogger("reshard")

RETRY_OPTIONS = ("attempts", "backoff", "stall_timeout")


class TransientError(Exception):
    """A fault that another attempt may not meet. The message says what it was."""

    def __init__(self, message: str, remedy: str | None = None, wait: float | None = None) -> None:
        super().__init__(message)
        self.remedy = remedy or "Check the endpoint and the network"  # if it does not pass
        self.wait = wait  # seconds until it passes, if the server says


class ThrottledError(TransientError):
    """The store sheds load, which it will do for as long as there is too much."""

    def __init__(self, message: str, remedy: str | None = None, wait: float | None = None) -> None:
        super().__init__(message, remedy or "The store is overloaded or is limiting requests. Lower --workers", wait)


class CredentialsError(TransientError):
    """The credentials are missing or stale. Another look may find good ones, but failing that a rerun will not."""


def is_throttle(status: int) -> bool:
    return status in (429, 503)


def is_retryable(status: int) -> bool:
    """Of the server's errors, only "not implemented" and "no space" would be the same next time."""
    return status in (408, 429) or (500 <= status < 600 and status not in (501, 507))


def certificate_error(doing: str, error: BaseException, remedy: str) -> StorageError | None:
    """The error to raise, if a client's error comes of OpenSSL's verdict on a certificate."""
    verdict = None
    cause: BaseException | None = error
    while cause is not None:  # the innermost is OpenSSL's own: aiohttp wraps it in a subclass
        if isinstance(cause, ssl.SSLCertVerificationError):
            verdict = cause
        cause = cause.__cause__ or cause.__context__
    if verdict is None:
        return None
    why = getattr(verdict, "verify_message", "it fails verification").rstrip(".")
    return StorageError(
        f"Cannot {doing}: the server's TLS certificate is not trusted ({why}). Check the endpoint's name. "
        f"If a private CA signed it, {remedy}."
    )


class _Warnings:
    """One for each process, so that its threads and stores do not all say the same."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._first = 0.0
        self._last = -math.inf
        self._said = -math.inf
        self._waiting_until = -math.inf

    def retrying(self, doing: str, error: TransientError) -> None:
        with self._lock:
            now = time.monotonic()
            if not self._count or now - self._last > QUIET_SECONDS:
                self._count = 0
                self._first = now
            count = self._count + 1
            seconds = max(now - self._first, 1)
            self._last = now
            if count < BURST or now - self._said < QUIET_SECONDS:
                self._count = count
                return
            self._count = 0
            self._said = now
        log.warning("Retrying after %d failed requests in %.0f s, the last to %s: %s.", count, seconds, doing, error)

    def waiting(self, doing: str, error: TransientError, seconds: float) -> None:
        with self._lock:
            now = time.monotonic()
            if now < self._waiting_until:
                return
            self._waiting_until = now + max(seconds, QUIET_SECONDS)
        log.warning("Waiting %.0f s to %s: %s. %s.", seconds, doing, error, error.remedy)


_warnings = _Warnings()


@dataclass
class _Tries:
    """How one request has failed so far."""

    passes: int  # of the process's requests, when this one last looked
    faults: int = 0
    throttles: int = 0  # since any request of the process last passed
    waited: float = 0.0  # seconds, for rate limits whose end the server gave

    def count_throttle(self, passes: int) -> int:
        if passes != self.passes:
            self.passes = passes
            self.throttles = 0
        self.throttles += 1
        self.faults = 0  # an overloaded store also drops some requests, and those must not add up
        return self.throttles


@dataclass
class RetryPolicy:
    attempts: int = 10
    backoff: float = 0.25  # seconds before the second attempt, doubled for each one after
    stall_timeout: float = 60.0  # seconds in which a request makes no progress
    has_served: bool = False  # whether the store has taken a request, so that its address and keys are right
    stopped: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        self._pace = Pace(self.backoff)

    def __reduce__(self) -> tuple[type[Self], tuple[int, float, float, bool]]:
        return type(self), (self.attempts, self.backoff, self.stall_timeout, True)  # it has served the driver

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> Self:
        """Remove this class's fields from a store's options."""
        given = {name: options.pop(name) for name in RETRY_OPTIONS if name in options}
        for name, value in given.items():
            if not isinstance(value, int if name == "attempts" else int | float) or value <= 0:
                raise InputError(f"The storage option {name} is {value!r}. Give a number above zero.")
        return cls(**given)

    def run(self, doing: str, request: Callable[[], T]) -> T:
        """Make the request until it passes. `doing` completes "Cannot ..."."""
        tries = _Tries(self._pace.passes)
        while True:
            self._pace.wait_for_turn(self._pause)
            if self.stopped.is_set():
                raise StorageError(f"Cannot {doing}: the job is stopping.")
            try:
                result = request()
            except TransientError as error:
                if not self.stopped.is_set():
                    self._pause(self._seconds_to_pause(doing, error, tries))
                continue
            self.has_served = True
            self._pace.passed()
            return result

    def _seconds_to_pause(self, doing: str, error: TransientError, tries: _Tries) -> float:
        """Count a failure, and raise if it is one too many."""
        if error.wait is not None:
            if tries.waited + error.wait > MAX_RATE_LIMIT_WAIT:
                raise self._given_up(doing, error, "it lasts more than an hour")
            _warnings.waiting(doing, error, error.wait)
            pause = error.wait * random.uniform(1, 1.02)
            tries.waited += pause
            return pause
        if isinstance(error, ThrottledError):
            self._pace.throttled()
            failures = tries.count_throttle(self._pace.passes)
            # The store may be serving other processes, which this one cannot see. So it takes very many to give up.
            if failures >= self.attempts * THROTTLES:
                raise self._given_up(doing, error, f"tried {failures} times, in which the store took no request")
        else:
            tries.faults += 1
            failures = tries.faults
            if failures >= self.attempts:
                raise self._given_up(doing, error, f"tried {failures} times")
        _warnings.retrying(doing, error)
        doublings = min(failures, self.attempts, 30) - 1
        # Jitter keeps workers that were throttled together from coming back together.
        return min(self.backoff * 2.0**doublings, MAX_BACKOFF) * random.uniform(0.25, 1)

    def _given_up(self, doing: str, error: TransientError, why: str) -> StorageError:
        """The error to end with. It advises a rerun only where this process has reached the store."""
        is_reached = self._pace.passes > 0 or isinstance(error, ThrottledError)
        remedy = error.remedy
        if is_reached and not isinstance(error, CredentialsError):
            remedy += ", then run the same command again"
        return StorageError(f"Cannot {doing}: {error} ({why}). {remedy}.")

    def _pause(self, seconds: float) -> None:
        self.stopped.wait(seconds)
