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
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import ray
import yaml

from reshard.errors import InputError, StorageError

LAUNCHER_CONFIG = "ray_bootstrap_config.yaml"  # Ray's launcher leaves it in the head's home
# Declared on a node type, this keeps movers off its nodes, even those that the autoscaler has yet to launch.
ROLE = "reshard/role"
VERIFIER = "verifier"
_HEAD = "node:__internal_head__"  # a resource that only the head has
_ASK_HEAD_SECONDS = 60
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
    settings = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    settings["RAY_worker_niceness"] = "0"  # the local executor's threads do not yield to other programs either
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
    with (
        contextlib.suppress(FileExistsError),
        open(os.open(token, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file,
    ):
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
    return dict(ray._private.state.available_resources_per_node()) if _is_member() else {}


def caller() -> Caller | None:
    if ray._private.worker.global_worker.mode != ray.WORKER_MODE:
        return None
    context = ray.get_runtime_context()
    return Caller(context.get_node_id(), context.get_assigned_resources().get("CPU", 0))


def possible_nodes() -> list[Node]:
    """The nodes that an autoscaler may run at once, as far as is known.

    Ray's autoscalers do not publish this. The launcher leaves its config on the head; elsewhere RESHARD_NODE_TYPES can
    hold the same `available_node_types` mapping.
    """
    given = os.environ.get("RESHARD_NODE_TYPES")
    try:
        types = yaml.safe_load(given) if given else (yaml.safe_load(_head()[0]) or {}).get("available_node_types", {})
        found = []
        for name, kind in types.items():
            cpus, gpus, memory = (float(kind.get("resources", {}).get(key, 0)) for key in ("CPU", "GPU", "memory"))
            node = Node("", name, cpus, gpus, memory or cpus * (2 << 30), kind.get("labels", {}).get(ROLE) == VERIFIER)
            found += [node] * min(kind.get("max_workers", 0), 1024)
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        place = "RESHARD_NODE_TYPES" if given else f"~/{LAUNCHER_CONFIG} on the head"
        raise InputError(
            f"Cannot read the node types in {place}. "
            "They look like {gpu: {max_workers: 2, resources: {CPU: 96, GPU: 8}}}."
        ) from None
    return found


def may_grow() -> bool:
    """Whether an autoscaler may add nodes. Ray does not say, but what started the head does."""
    if possible_nodes():
        return True
    if kuberay_command := _head()[1].split():
        return "--no-monitor" in kuberay_command  # KubeRay's autoscaler takes the place of Ray's monitor
    return _managed_head() is not None


def wait_seconds() -> float:
    """How long to wait for resources that the cluster does not have free now."""
    given = os.environ.get("RESHARD_WAIT_SECONDS")
    try:
        return float(given) if given else 900 if may_grow() else 120
    except ValueError:
        raise InputError(f"RESHARD_WAIT_SECONDS is {given!r}. Give a number of seconds.") from None


def launches() -> tuple[list[str], list[str]]:
    """The type of each node that the autoscaler is starting, and of each that it has failed to launch."""
    if not _is_member():
        return [], []
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    try:
        reply = ray._private.worker.global_worker.gcs_client.get_cluster_status(timeout_s=5)
    except ray.exceptions.RayError:
        return [], []
    state = GetClusterStatusReply.FromString(reply).autoscaling_state
    requested = [asked.ray_node_type_name for asked in state.pending_instance_requests for _ in range(asked.count)]
    starting = requested + [instance.ray_node_type_name for instance in state.pending_instances]
    return starting, [failed.ray_node_type_name for failed in state.failed_instance_requests]


def _is_member() -> bool:
    return bool(ray._private.worker.global_worker.connected)


def _managed_head() -> str | None:
    """The head's id, if a launcher or an operator started the cluster: they name their node groups."""
    alive = [node for node in ray.nodes() if node["Alive"]] if ray.is_initialized() else []
    if any(node["Labels"].get("ray.io/node-group") for node in alive):
        return next((node["NodeID"] for node in alive if _HEAD in node["Resources"]), None)
    return None


def _head() -> tuple[str, str]:
    """The launcher's config, and the command that KubeRay started the head with. Either may be empty."""
    config, command = _reader()()
    if config or "--head" in command.split():
        return config, command
    return _ask(head) if (head := _managed_head()) else ("", "")


@functools.cache
def _ask(head: str) -> tuple[str, str]:
    reply = ray.remote(num_cpus=0, resources={_HEAD: 0.001}, scheduling_strategy="DEFAULT")(_reader()).remote()
    try:
        config, command = ray.get(reply, timeout=_ASK_HEAD_SECONDS)
    except ray.exceptions.RayError:
        ray.cancel(reply)
        return "", ""
    return config, command


def _reader() -> Callable[[], tuple[str, str]]:
    """A nested function is pickled by value, so the head can run it without having reshard."""

    def read() -> tuple[str, str]:
        config = Path.home() / LAUNCHER_CONFIG
        return config.read_text() if config.is_file() else "", os.environ.get("KUBERAY_GEN_RAY_START_CMD", "")

    return read
