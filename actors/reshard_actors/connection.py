"""Join a Ray cluster, or start a private one."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import ray

from reshard.errors import StorageError

LAUNCHER_CONFIG = "ray_bootstrap_config.yaml"  # Ray's launcher leaves it in the head's home
log = logging.getLogger("reshard")


@contextlib.contextmanager
def connect() -> Iterator[None]:
    """Use the Ray that is connected already, or the one that RAY_ADDRESS names (jobs set it), or else a new one."""
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS") or "local"
    with tempfile.TemporaryDirectory(prefix="reshard-ray-", ignore_cleanup_errors=True) as home, _news_to_log():
        try:
            with _private(Path(home)) if address == "local" else contextlib.nullcontext():
                _init(address)
            yield
        finally:
            ray.shutdown()


def _init(address: str) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    options = {"include_dashboard": False, "object_store_memory": 256 << 20} if address == "local" else {}
    try:
        with contextlib.redirect_stdout(sys.stderr):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:
        if address == "local":
            raise StorageError(f"Cannot start Ray: {error}. Try --executor local.") from error
        raise StorageError(
            f"Cannot join the Ray cluster that RAY_ADDRESS names: {str(error).rstrip('.')}. "
            "Check the address and Ray's auth token, or use --executor local."
        ) from error
    finally:
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray replaces it with one that exits


@contextlib.contextmanager
def _news_to_log() -> Iterator[None]:
    """Ray prints a paragraph for each dead worker on standard output, which belongs to --json, with no setting for it.

    reshard reports losses itself, so these are kept for debugging only.
    """
    worker = ray._private.worker
    show = worker.print_to_stdstream
    worker.print_to_stdstream = lambda data, *_, **__: log.debug("Ray says: %s", " ".join(data["lines"]))
    try:
        yield
    finally:
        worker.print_to_stdstream = show


@contextlib.contextmanager
def _private(home: Path) -> Iterator[None]:
    """Ray processes started in this block stay on loopback, and ask no cloud metadata address who they are.

    Only a launcher config in the home folder stops the asking. So they get a home of links to the real one, with that
    file added.
    """
    with contextlib.suppress(OSError):
        _share_token(home)
    with contextlib.suppress(OSError):
        for entry in Path.home().iterdir():
            if entry.name not in (LAUNCHER_CONFIG, ".ray"):
                (home / entry.name).symlink_to(entry)
    (home / LAUNCHER_CONFIG).write_text("provider: {type: local}\n")
    settings = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    settings["RAY_worker_niceness"] = "0"  # the local executor's threads do not yield to other programs either
    before = {name: os.environ.get(name) for name in settings}
    constants = ray._private.ray_constants  # it read the last of those variables when Ray was imported
    clustered, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    os.environ.update(settings)
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = clustered
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _share_token(home: Path) -> None:
    """Ray remembers its auth token for the life of a process, so every cluster started here gets the user's own."""
    token = Path.home() / ".ray/auth_token"
    token.parent.mkdir(0o700, exist_ok=True)
    with (
        contextlib.suppress(FileExistsError),
        open(os.open(token, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file,
    ):
        file.write(secrets.token_hex(32))
    (home / ".ray").mkdir(0o700)
    shutil.copy(token, home / ".ray")
