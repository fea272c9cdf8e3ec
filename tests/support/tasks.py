"""Small tasks for testing executors. They live here so that Ray's workers can import them."""

import logging
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from reshard.errors import InputError
from reshard.run.executor import Series


@dataclass
class Locate:
    """Where it ran, after a pause."""

    seconds: float = 0

    def run(self, worker):
        import ray

        time.sleep(self.seconds)
        context = ray.get_runtime_context()
        return {
            "node": context.get_node_id(),
            "pid": os.getpid(),
            "resources": context.get_assigned_resources(),
            "torch": "torch" in sys.modules,
            "home": sorted(os.listdir(Path.home())),
        }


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
        store, mover = worker.stores["target"], os.urandom(8)  # a store takes equal bytes for its own earlier write
        if any(store.create(f"died/{self.name}-{count}", mover) for count in range(self.kills)):
            os.kill(os.getpid(), signal.SIGKILL)
        store.put(self.name, self.name.encode())
        return self.name


@dataclass
class Refuse:
    """Raises on every node but the listed ones."""

    nodes: tuple = ()

    def run(self, worker):
        if Locate().run(worker)["node"] not in self.nodes:
            raise InputError("Not on this node.")


@dataclass
class AppendSlowly:
    path: Path

    def run(self, worker):
        for _ in range(1000):
            with self.path.open("a") as file:
                file.write("x")
            time.sleep(0.001)


@dataclass
class Square:
    number: int

    def run(self, worker):
        return self.number**2


class Squares(Series):
    def task(self, number):
        return Square(number)

    def total(self, results):
        return sum(results.values())


@dataclass
class WaitFor:
    path: Path

    def run(self, worker):
        deadline = time.monotonic() + 120
        while not self.path.exists() and time.monotonic() < deadline:
            time.sleep(0.02)


@dataclass
class Announced:
    """Runs a task, after making one file and waiting for another."""

    task: object
    begun: Path
    gate: Path

    def run(self, worker):
        self.begun.touch()
        WaitFor(self.gate).run(worker)
        return self.task.run(worker)


class Bug:
    def run(self, worker):
        return {}["in a task"]


class BugInSeries(Series):
    def task(self, number):
        return {}["in a series"]


class BugInUnpacking(Squares):
    def __reduce__(self):
        return Bug().run, (None,)
