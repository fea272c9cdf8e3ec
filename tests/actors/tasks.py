"""Tasks for this folder's tests, where Ray's workers can import them."""

import logging
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class WarnAndWait:
    """Logs a burst of warnings, and returns whether the file then appeared."""

    path: Path

    def run(self, worker):
        for number in range(100):
            logging.getLogger("reshard").warning("Retry %d of %d.", number, os.getpid())
        deadline = time.monotonic() + 120
        while not self.path.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.path.exists()


@dataclass
class Write:
    """Writes a file, after killing the first `kills` movers that try."""

    name: str
    kills: int = 0

    def run(self, worker):
        store, mover = worker.stores[0], os.urandom(8)  # a store takes equal bytes for its own earlier write
        if any(store.create(f"died/{self.name}-{count}", mover) for count in range(self.kills)):
            os.kill(os.getpid(), signal.SIGKILL)
        store.put(self.name, self.name.encode())
        return self.name
