"""Find and run the servers that scripts/install-servers puts under .tools/."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from tests.support.offline import ROOT


def find(path):
    """A program under .tools/, or else on PATH, or else None."""
    installed = ROOT / ".tools" / path
    return str(installed) if installed.exists() else shutil.which(installed.name)


class PrivateCa:
    """A new CA, whose certificate is `bundle`, and a `certificate` and `key` for 127.0.0.1, named as MinIO wants."""

    def __init__(self, folder):
        self.bundle, self.certificate, self.key = (f"{folder}/{n}" for n in ("ca.pem", "public.crt", "private.key"))
        Path(folder).mkdir(parents=True, exist_ok=True)
        new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        for rest in (
            "-subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
            "-subj /CN=server -keyout private.key -out public.crt -CA ca.pem -CAkey ca.key "
            "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        ):
            subprocess.run(f"{new} {rest}".split(), cwd=folder, check=True, capture_output=True)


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
