"""Join a Ray cluster or start a private one, and see what it has and what its autoscaler may add.

Every use of ray._private is in this file. Check them before raising the cap on Ray's version.
"""

import contextlib
import functools
import logging
import os
import secrets
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
import ray.util.client
import yaml

from reshard.errors import InputError, StorageError

LAUNCHER_CONFIG = "ray_bootstrap_config.yaml"  # Ray's launcher leaves it in the head's home
# Declared on a node type, this keeps movers off its nodes, even those that the autoscaler has yet to launch.
ROLE = "reshard/role"
VERIFIER = "verifier"
_HEAD = "node:__internal_head__"  # a resource that only the head has
_ASK_HEAD_SECONDS = 60
_MOST_OF_A_TYPE = 1024  # nodes. A config may allow any number
_MEMORY_PER_CPU = 2 << 30  # of a node type that states no memory
log = logging.getLogger("reshard")


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    cpus: float
    gpus: float
    memory: float
    reserved: bool = False  # for verifiers
    head: bool = False


@dataclass(frozen=True)
class Caller:
    """The actor or task that reshard was called in."""

    node: str
    cpus: float


@contextlib.contextmanager
def connect() -> Iterator[None]:
    """Use the Ray that is connected already, or the one that RAY_ADDRESS names (jobs set it), or else a new one."""
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS") or "local"
    quiet = patch.object(ray._private.worker, "print_to_stdstream", _print_to_log)
    with tempfile.TemporaryDirectory(prefix="reshard-ray-", ignore_cleanup_errors=True) as home, quiet:
        try:
            with _private(Path(home)) if address == "local" else contextlib.nullcontext():
                _init(address)
            yield
        finally:
            ray.shutdown()


def _init(address: str) -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    options = {}
    if address == "local":
        options = {"include_dashboard": False, "object_store_memory": 256 << 20}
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


def _print_to_log(data: dict[str, list[str]], *arguments: object, **named: object) -> None:
    """Ray prints a paragraph for each dead worker on standard output, which belongs to --json, with no setting for it.

    reshard reports losses itself, so these are kept for debugging only.
    """
    log.debug("Ray says: %s", " ".join(data["lines"]))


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
    settings = {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",  # the local executor's threads do not yield to other programs either
    }
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:  # patch.dict would also undo what Ray sets meanwhile
        with patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False):  # read when Ray was imported
            yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def _share_token(home: Path) -> None:
    """Ray remembers its auth token for the life of a process, so every cluster started here gets the user's own."""
    token = Path.home() / ".ray/auth_token"
    token.parent.mkdir(0o700, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        descriptor = os.open(token, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with open(descriptor, "w") as file:
            file.write(secrets.token_hex(32))
    (home / ".ray").mkdir(0o700)
    shutil.copy(token, home / ".ray")


def nodes() -> list[Node]:
    """The nodes that are alive, with their whole resources, used or not."""
    return [
        Node(
            node["NodeID"],
            f"{node['NodeManagerHostname']} (node {node['NodeID'][:8]})",
            cpus=node["Resources"].get("CPU", 0),
            gpus=node["Resources"].get("GPU", 0),
            memory=node["Resources"].get("memory", 0),
            reserved=node["Labels"].get(ROLE) == VERIFIER,
            head=_HEAD in node["Resources"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def free_resources() -> dict[str, dict[str, float]]:
    """What nobody held a moment ago, by node id. Ray Client cannot tell, and gives no nodes."""
    if not _is_member():
        return {}
    return dict(ray._private.state.available_resources_per_node())


def caller() -> Caller | None:
    """The actor or task that this runs in. None in a driver."""
    if not _is_member():
        return None
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE:  # get_task_id would tell too, but logs a warning in a driver
        return None
    return Caller(context.get_node_id(), context.get_assigned_resources().get("CPU", 0))


def _is_member() -> bool:
    """Whether this process is on one of the cluster's nodes, and does not merely reach it through Ray Client."""
    return ray.is_initialized() and not ray.util.client.ray.is_connected()


def possible_nodes() -> list[Node]:
    """The nodes that an autoscaler may run at once, as far as is known.

    Ray's autoscalers do not publish this. The launcher leaves its config on the head; elsewhere RESHARD_NODE_TYPES can
    hold the same `available_node_types` mapping.
    """
    given = os.environ.get("RESHARD_NODE_TYPES")
    try:
        if given:
            return _nodes_of(yaml.safe_load(given))
        config = yaml.safe_load(_launcher_config()) or {}
        return _nodes_of(config.get("available_node_types", {}))
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        place = "RESHARD_NODE_TYPES" if given else f"~/{LAUNCHER_CONFIG} on the head"
        raise InputError(
            f"Cannot read the node types in {place}. "
            "They look like {gpu: {max_workers: 2, resources: {CPU: 96, GPU: 8}}}."
        ) from None


def _nodes_of(node_types: Mapping[str, Any]) -> list[Node]:
    possible = []
    for name, node_type in node_types.items():
        resources = node_type.get("resources", {})
        cpus = float(resources.get("CPU", 0))
        gpus = float(resources.get("GPU", 0))
        memory = float(resources.get("memory", 0)) or cpus * _MEMORY_PER_CPU
        reserved = node_type.get("labels", {}).get(ROLE) == VERIFIER
        count = min(node_type.get("max_workers", 0), _MOST_OF_A_TYPE)
        possible += [Node("", name, cpus, gpus, memory, reserved)] * count
    return possible


def may_grow() -> bool:
    """Whether an autoscaler may add nodes. Unless RESHARD_NODE_TYPES says, a managed cluster is taken to have one."""
    if possible_nodes():
        return True
    if os.environ.get("RESHARD_NODE_TYPES"):
        return False
    return _managed_head() is not None


def wait_seconds() -> float:
    """How long to wait for resources that the cluster does not have free now."""
    given = os.environ.get("RESHARD_WAIT_SECONDS")
    if not given:
        return 900 if may_grow() else 120
    try:
        return float(given)
    except ValueError:
        raise InputError(f"RESHARD_WAIT_SECONDS is {given!r}. Give a number of seconds.") from None


def _managed_head() -> str | None:
    """The head's id, if a launcher or an operator started the cluster: they name their node groups."""
    if not ray.is_initialized():
        return None
    alive = [node for node in ray.nodes() if node["Alive"]]
    if not any(node["Labels"].get("ray.io/node-group") for node in alive):
        return None
    return next((node["NodeID"] for node in alive if _HEAD in node["Resources"]), None)


def _launcher_config() -> str:
    """The config that Ray's launcher left on the head. Empty if there is none."""
    here = Path.home() / LAUNCHER_CONFIG
    if here.is_file():
        return here.read_text()
    head = _managed_head()
    return _config_on(head) if head else ""


@functools.cache
def _config_on(head: str) -> str:
    def read() -> str:  # nested, so that it is pickled by value and runs where reshard is not installed
        config = Path.home() / LAUNCHER_CONFIG
        return config.read_text() if config.is_file() else ""

    reply = ray.remote(num_cpus=0, resources={_HEAD: 0.001}, scheduling_strategy="DEFAULT")(read).remote()
    try:
        return str(ray.get(reply, timeout=_ASK_HEAD_SECONDS))
    except ray.exceptions.RayError:
        ray.cancel(reply)
        return ""
