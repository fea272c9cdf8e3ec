"""A private CA's certificates, which travel with a store: other nodes may not have the driver's file."""

import contextlib
import functools
import os
import ssl
import tempfile
from pathlib import Path

from reshard.errors import InputError


class CaBundle:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        try:
            self._pem = self._path.read_bytes()
            _check(self._path, self._pem)
        except OSError as error:
            why = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise InputError(
                f"Cannot use the CA bundle {self._path}: {why}. Check AWS_CA_BUNDLE and the storage option verify."
            ) from None

    def path(self) -> str:
        """A file on this machine that holds them, since botocore takes nothing else."""
        with contextlib.suppress(OSError):
            if self._path.read_bytes() == self._pem:
                return str(self._path)
        return _unlinked_copy(self._pem)


@functools.cache
def _check(path: Path, pem: bytes) -> None:
    """Once for each content: a system's bundle takes a while to parse."""
    ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)


@functools.cache
def _unlinked_copy(pem: bytes) -> str:
    """It lasts as long as the process, and a worker that is killed leaves nothing."""
    with tempfile.TemporaryFile() as file:
        file.write(pem)
        return f"/dev/fd/{os.dup(file.fileno())}"
