"""Find and run the servers that scripts/install-servers puts under .tools/."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time

from tests.support.offline import ROOT


def find(path):
    """A program under .tools/, or else on PATH, or else None."""
    installed = ROOT / ".tools" / path
    return str(installed) if installed.exists() else shutil.which(installed.name)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving(command, ready, **popen):
    """Run a server for the length of the block, which starts once `ready()` is true."""
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, **popen)
        try:
            deadline = time.monotonic() + 120
            while not ready():
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.05)
            yield server
        finally:
            server.kill()
            server.wait()
