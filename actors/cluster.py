"""Join a Ray cluster or start one, and see what it has."""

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
from dataclasses import dataclass
from pathlib import Path

import ray
import yaml

from reshard.errors import InputError, StorageError

LAUNCHER_CONFIG = "ray_bootstrap_config.yaml"  # Ray's launcher leaves it in the head's home


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    cpus: float
    gpus: float
    memory: float


def nodes() -> list[Node]:
    """The nodes that are alive, with their whole resources, used or not."""
    return [
        Node(
            node["NodeID"],
            f"{node['NodeManagerHostname']} (node {node['NodeID'][:8]})",
            *(node["Resources"].get(resource, 0) for resource in ("CPU", "GPU", "memory")),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def possible_nodes() -> list[Node]:
    """The nodes that an autoscaler may run at once, as far as is known.

    Ray's autoscalers do not publish this. The launcher leaves its config on the head; elsewhere RESHARD_NODE_TYPES can
    hold the same `available_node_types` mapping.
    """
    given, config = os.environ.get("RESHARD_NODE_TYPES"), Path.home() / LAUNCHER_CONFIG
    try:
        if given:
            types = yaml.safe_load(given)
        else:
            types = yaml.safe_load(config.read_text()).get("available_node_types", {}) if config.is_file() else {}
        found = []
        for name, kind in types.items():
            cpus, gpus, memory = (float(kind.get("resources", {}).get(key, 0)) for key in ("CPU", "GPU", "memory"))
            found += [Node("", name, cpus, gpus, memory or cpus * (2 << 30))] * min(kind.get("max_workers", 0), 1024)
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        raise InputError(
            f"Cannot read the node types in {'RESHARD_NODE_TYPES' if given else config}. "
            "They look like {gpu: {max_workers: 2, resources: {CPU: 96, GPU: 8}}}."
        ) from None
    return found


def may_grow() -> bool:
    """Whether an autoscaler may add nodes. Ray does not say, but its launcher and KubeRay name their node groups."""
    return bool(possible_nodes()) or any(node.get("Labels", {}).get("ray.io/node-group") for node in ray.nodes())


def wait_seconds() -> float:
    """How long to wait for resources that the cluster does not have free now."""
    given = os.environ.get("RESHARD_WAIT_SECONDS")
    try:
        return float(given) if given else 900 if may_grow() else 120
    except ValueError:
        raise InputError(f"RESHARD_WAIT_SECONDS is {given!r}. Give a number of seconds.") from None


@contextlib.contextmanager
def connect() -> Iterator[None]:
    """Use the Ray that is connected already, or the one that RAY_ADDRESS names (jobs set it), or else a new one."""
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS") or "local"
    with tempfile.TemporaryDirectory(prefix="reshard-ray-", ignore_cleanup_errors=True) as home, _news_to_stderr():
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
def _news_to_stderr() -> Iterator[None]:
    """Ray reports dead workers on standard output, which belongs to --json, and has no setting for that."""
    worker = ray._private.worker
    show = worker.print_to_stdstream
    worker.print_to_stdstream = lambda data, *rest, **named: show(data | {"is_err": True}, *rest, **named)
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
