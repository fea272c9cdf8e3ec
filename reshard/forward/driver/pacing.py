"""Log the progress of a long pass, and stay silent in a short one."""

import time
from collections.abc import Callable

LOG_SECONDS = 10

Log = Callable[[str], None]


def seldom(log: Log) -> Log:
    """A log that drops a line unless LOG_SECONDS have passed since its last one, or since it was made."""
    last = time.monotonic()

    def paced(line: str) -> None:
        nonlocal last
        if time.monotonic() - last > LOG_SECONDS:
            last = time.monotonic()
            log(line)

    return paced
