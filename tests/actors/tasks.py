"""Tasks for this folder's tests, where Ray's workers can import them."""

import logging
import os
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
