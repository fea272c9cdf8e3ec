"""Imports the frameworks once, forks a process for each local rank, and relays the driver's calls to them."""

import contextlib
import gc
import os
import pickle
import signal
import socket
import sys
import tempfile
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, NoReturn

from reshard.errors import InputError, ReshardError
from reshard.forward.group import Call, Capacity, died
from reshard.forward.rank import device
from reshard.machine import cores, free_memory


class FolderShelf:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def put(self, value: Any) -> str:
        with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
        return file.name

    def get(self, label: str) -> Any:
        with open(label, "rb") as file:
            return pickle.load(file)


class _Forked(NamedTuple):
    """A rank's process."""

    pid: int
    link: Connection


class Server:
    """Answers LocalGroup's questions, each of which names one of its public methods."""

    def __init__(self, driver: Connection, asked_device: str, folder: str) -> None:
        self._driver = driver
        self._shelf = FolderShelf(folder)
        self._ranks: list[_Forked] = []
        self._fault: ReshardError | None = None
        try:
            self._gpus = 0 if asked_device == "cpu" else device.count_gpus()
            if asked_device == "gpu" and not self._gpus:
                raise InputError(
                    f"--device is gpu, but torch sees no GPU on {socket.gethostname()}. Install a CUDA build of torch "
                    "and check CUDA_VISIBLE_DEVICES, or use --device cpu."
                )
            if not self._gpus:  # CUDA does not survive a fork, and Transformer Engine starts it when imported
                device.rank_class(None)
                gc.freeze()  # or each rank's collector would copy every page that it shares
        except ReshardError as error:
            self._fault = error

    def serve(self) -> None:
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    method, args = self._driver.recv()
                    self._driver.send(self._fault or getattr(self, method)(*args))
        finally:
            self._stop()

    def capacity(self) -> Capacity:
        return Capacity(self._gpus, cores(), free_memory(), idle=self._gpus or cores())

    def start(self, size: int) -> int:
        for number in range(len(self._ranks), size):
            server_end, rank_end = Pipe()
            pid = os.fork()
            if pid == 0:
                self._become_rank(number, rank_end, server_end)
            rank_end.close()
            self._ranks.append(_Forked(pid, server_end))
        return len(self._ranks)

    def run(self, calls: dict[int, Call]) -> dict[int, Any] | ReshardError:
        waiting = {self._ranks[rank].link: rank for rank in calls}
        for link, rank in waiting.items():
            with contextlib.suppress(OSError):  # a dead rank shows below
                link.send(calls[rank])
        answers = {}
        while waiting:
            ready = wait([self._driver, *waiting])
            if self._driver in ready:
                raise EOFError  # the driver has gone
            for link in [link for link in waiting if link in ready]:
                rank = waiting.pop(link)
                try:
                    answers[rank] = link.recv()
                except (EOFError, OSError):
                    self._stop()
                    return died(rank)
            if failed := [answer for answer in answers.values() if isinstance(answer, ReshardError)]:
                self._stop()
                return failed[0]
        return dict(sorted(answers.items()))

    def _become_rank(self, number: int, link: Connection, server_end: Connection) -> NoReturn:
        """In a new process: close the server's links, so that their ends are noticed, and answer calls."""
        try:
            self._driver.close()
            server_end.close()
            for earlier in self._ranks:
                earlier.link.close()
            host = device.Host(number, number % self._gpus if self._gpus else None, self._shelf)
            while True:
                method, args = link.recv()
                link.send(host.call(method, args))
        finally:
            os._exit(1)

    def _stop(self) -> None:
        for rank in self._ranks:
            os.kill(rank.pid, signal.SIGKILL)
        while self._ranks:
            rank = self._ranks.pop()
            rank.link.close()
            os.waitpid(rank.pid, 0)


if __name__ == "__main__":
    descriptor, asked_device, folder = sys.argv[1:]
    Server(Connection(int(descriptor)), asked_device, folder).serve()
