"""Find out, before the work, that every worker can read the source and write to the target."""

import contextlib
import logging
import socket
from collections.abc import Iterator
from dataclasses import dataclass

from reshard.checkpoint.checkpoint import TARGET
from reshard.errors import InputError, ReshardError
from reshard.run.commit.journal import new_token
from reshard.run.mover.worker import Worker
from reshard.sources.unpublished import JOURNAL
from reshard.storage import Reader, Writer
from reshard.storage.parallel import Errand, together


@dataclass(frozen=True)
class SeeSource:
    """Read one byte of a source, as the driver has seen it."""

    source: str
    path: str
    version: str

    def run(self, worker: Worker) -> None:
        store = worker.stores[self.source]
        try:
            store.read(self.path, 0, 1, self.version)
        except InputError:
            if store.remote:
                raise
            raise _not_shared(store) from None


@dataclass(frozen=True)
class WriteTarget:
    """Find the file that the driver has left in the target, and write one."""

    probe: str

    def run(self, worker: Worker) -> None:
        store = worker.writer(TARGET)
        if store.get(self.probe) is None:
            raise _not_shared(store)
        with probed(store):
            pass


def check_writable(target: Writer) -> Errand[list[str]]:
    """Raise if the target cannot take a claim, or a deletion.

    What could only be warned of is tried meanwhile, and logged as well. Once that has ended, nothing is left behind.
    """
    target.check_target()
    if not target.remote:
        return Errand(target, list)
    probe = _new_probe()
    # These take one round trip. Whatever decides how workers write belongs among them, before the store is sent there.
    warnings = list[str]()
    together(
        lambda: target.create(probe, b"first"),
        lambda: target.delete(_new_probe()),
        lambda: warnings.extend(_try_checksum(target)),
    )
    return Errand(target, lambda: warnings + _try_condition(target, probe)).start()


def _try_checksum(target: Writer) -> list[str]:
    """A warning, if the store keeps a body that differs from every checksum that can be sent with it."""
    target.choose_checksum(_new_probe())
    if target.checks_writes:
        return []
    return _logged(
        f"The store of {target.url} checks neither a CRC32 nor an MD5, so it would keep bytes that were damaged on the "
        "way. Every file is read back there, even with --verify none."
    )


def _try_condition(target: Writer, probe: str) -> list[str]:
    """A warning, if this file can be created a second time."""
    overwritten = target.create(probe, b"second")
    target.delete(probe)
    if not overwritten:
        return []
    return _logged(
        f"The store of {target.url} ignores conditional writes, so it cannot keep two jobs apart: run one at a time "
        "there. If it is Google Cloud Storage, use a gs:// URL."
    )


def _logged(warning: str) -> list[str]:
    logging.getLogger("reshard").warning("%s", warning)
    return [warning]


@contextlib.contextmanager
def probed(target: Writer) -> Iterator[WriteTarget]:
    """Leave a file for workers to find, including those that join later."""
    probe = _new_probe()
    target.put(probe, b"")
    try:
        yield WriteTarget(probe)
    except BaseException:
        if not target.remote:  # a store that has just failed is not waited for again; the next run removes the file
            with contextlib.suppress(ReshardError):
                target.delete(probe)
        raise
    target.delete(probe)


def _new_probe() -> str:
    return f"{JOURNAL}probe-{new_token()}"


def _not_shared(store: Reader) -> InputError:
    return InputError(
        f"The {store.side} {store.url} is not shared: a worker on {socket.gethostname()} does not see there what the "
        "driver sees. Use a bucket, or a disk that every node mounts at that path, or --executor local."
    )
