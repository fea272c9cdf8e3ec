"""Try a request again when the fault may pass."""

import random
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from reshard.errors import InputError, StorageError

T = TypeVar("T")
LONGEST_PAUSE = 20.0


class TransientError(Exception):
    """A fault that another attempt may not meet. The message says what it was."""


@dataclass
class Patience:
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
        attempt = 1
        while True:
            if self.stopped.is_set():
                raise StorageError(f"Cannot {doing}: the job is stopping.")
            try:
                return request()
            except TransientError as error:
                if attempt >= self.attempts:
                    raise StorageError(
                        f"Cannot {doing}: {error} (tried {attempt} times). "
                        "Check the endpoint and the network, then run the same command again."
                    ) from None
            # Jitter keeps workers that were throttled together from coming back together.
            self._pause(min(self.backoff * 2 ** min(attempt - 1, 30), LONGEST_PAUSE) * random.uniform(0.25, 1))
            attempt += 1

    def _pause(self, seconds: float) -> None:
        self.stopped.wait(seconds)
