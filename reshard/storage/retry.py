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

T = TypeVar("T")
MAX_BACKOFF = 20.0
MAX_RATE_LIMIT_WAIT = 3600.0  # seconds that one request waits for a rate limit, in all
BURST = 3  # retries that are worth a warning
QUIET_SECONDS = 60.0  # between warnings
SLOW_DOWN = "The store is overloaded or is limiting requests. Lower --workers"
log = logging.getLogger("reshard")


class TransientError(Exception):
    """A fault that another attempt may not meet. The message says what it was."""

    def __init__(self, message: str, remedy: str | None = None, wait: float | None = None) -> None:
        super().__init__(message)
        self.remedy = remedy or "Check the endpoint and the network"  # if it does not pass
        self.wait = wait  # seconds until it passes, if the server says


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
class RetryPolicy:
    attempts: int = 10
    backoff: float = 0.25  # seconds before the second attempt, doubled for each one after
    stall_timeout: float = 60.0  # seconds in which a request moves no byte
    stopped: threading.Event = field(default_factory=threading.Event)

    def __reduce__(self) -> tuple[type[Self], tuple[int, float, float]]:
        return type(self), (self.attempts, self.backoff, self.stall_timeout)

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> Self:
        """Remove this class's fields from a store's options."""
        given = {name: options.pop(name) for name in ("attempts", "backoff", "stall_timeout") if name in options}
        for name, value in given.items():
            if not isinstance(value, int if name == "attempts" else int | float) or value <= 0:
                raise InputError(f"The storage option {name} is {value!r}. Give a number above zero.")
        return cls(**given)

    def run(self, doing: str, request: Callable[[], T]) -> T:
        """Make the request until it passes. `doing` completes "Cannot ..."."""
        attempt = 1
        waited = 0.0
        while not self.stopped.is_set():
            try:
                return request()
            except TransientError as error:
                if self.stopped.is_set():
                    break
                # Jitter keeps workers that were throttled together from coming back together.
                if error.wait is None and attempt < self.attempts:
                    _warnings.retrying(doing, error)
                    pause = min(self.backoff * 2 ** min(attempt - 1, 30), MAX_BACKOFF) * random.uniform(0.25, 1)
                    attempt += 1
                elif error.wait is not None and waited + error.wait <= MAX_RATE_LIMIT_WAIT:
                    _warnings.waiting(doing, error, error.wait)
                    pause = error.wait * random.uniform(1, 1.02)
                    waited += pause
                else:
                    why = f"tried {attempt} times" if error.wait is None else "it lasts more than an hour"
                    raise StorageError(
                        f"Cannot {doing}: {error} ({why}). {error.remedy}, then run the same command again."
                    ) from None
            self._pause(pause)
        raise StorageError(f"Cannot {doing}: the job is stopping.")

    def _pause(self, seconds: float) -> None:
        self.stopped.wait(seconds)
