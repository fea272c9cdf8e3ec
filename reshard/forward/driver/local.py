"""A group of ranks on this machine, without Ray."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from reshard.errors import ReshardError, StorageError
from reshard.forward.group import Call, Capacity, Label

SERVER_MODULE = "reshard.forward.rank.server"


class LocalGroup:
    """Talks to the ranks' server. That is a fresh interpreter, so the caller's __main__ is never run again."""

    def __init__(self, device: str = "auto") -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="reshard-ranks-")
        self._meetings = itertools.count()
        driver_end, server_end = socket.socketpair()
        with server_end:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", SERVER_MODULE, str(server_end.fileno()), device, self._folder.name],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output is kept for --json
                pass_fds=[server_end.fileno()],
                env=_server_environment(),
                process_group=0,
            )
        self._link = Connection(driver_end.detach())

    def __enter__(self) -> "LocalGroup":
        return self

    def __exit__(self, *error: object) -> None:
        self._link.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._server.pid, signal.SIGKILL)
        self._server.wait()
        self._folder.cleanup()

    def capacity(self) -> Capacity:
        return Capacity(*self._ask("capacity"))

    def is_ready(self, size: int, megatron: bool) -> bool:
        return True

    def start(self, size: int, gpus: int) -> int:
        return int(self._ask("start", size))

    def meeting_point(self, first: int = 0) -> str:
        return f"file://{self._folder.name}/{next(self._meetings)}"

    def run(self, calls: Mapping[int, Call]) -> dict[int, Any]:
        return dict(self._ask("run", dict(calls)))

    def forget(self, labels: Iterable[Label]) -> None:
        for path in labels:
            os.unlink(path)

    def _ask(self, method: str, *args: Any) -> Any:
        try:
            self._link.send((method, args))
            answer = self._link.recv()
        except (EOFError, OSError) as error:
            raise StorageError(
                "The process that starts the ranks has ended. If it printed an import error above, repair the "
                "install with `pip install 'reshard[verify]'`. Otherwise free some memory and run the command again."
            ) from error
        if isinstance(answer, ReshardError):
            raise answer
        return answer


def _server_environment() -> dict[str, str]:
    """This process's environment and import path. Collectives stay on loopback, unless the user says otherwise."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    return environment
