"""The actor that runs tasks. It holds the stores and the buffers, and imports no torch."""

import contextlib
import pickle
import threading

import ray

from reshard.errors import StorageError
from reshard.run.mover.worker import Setup, Worker
from reshard_actors.failures import die_on_sigterm
from reshard_actors.logs import Message, WarningQueue


class Mover:
    def __init__(self, setup: Setup) -> None:
        die_on_sigterm()
        self._worker = Worker(setup)
        self._lanes = threading.Semaphore(setup.lanes)
        self._lane_count = setup.lanes
        self._stopped = False
        self._warnings = WarningQueue()
        self._warnings.capture()

    def start(self) -> None:
        """Returns once the actor is up."""

    def run(self, tasks: bytes, setup: Setup | None = None) -> bytes:
        """The results of a list of tasks. Both travel as plain pickles, which cost less than Ray's."""
        results = []
        if setup:  # the next job of a pool
            self._worker.stores = setup.stores
        with self._lanes:
            for task in pickle.loads(tasks):
                if self._stopped:
                    raise StorageError("The mover is stopping.")
                results.append(task.run(self._worker))
        return pickle.dumps(results)

    @ray.method(concurrency_group="warnings")  # type: ignore[untyped-decorator]
    def warning(self) -> Message:
        """The next warning that is logged here, however long that takes."""
        return self._warnings.wait_for_one()

    @ray.method(concurrency_group="control")  # type: ignore[untyped-decorator]
    def stop(self) -> None:
        """Return when no task is running, or ever will."""
        self._stopped = True
        with contextlib.ExitStack() as stack:
            for store in self._worker.stores.values():
                stack.enter_context(store.stopping())
            for _ in range(self._lane_count):
                stack.enter_context(self._lanes)
