"""What a Ray cluster has, and what its autoscaler may add."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import ray
import yaml

from reshard.errors import InputError
from reshard_actors.connection import LAUNCHER_CONFIG as LAUNCHER_CONFIG
from reshard_actors.connection import connect as connect

# Declared on a node type, this keeps movers off its nodes, even those that the autoscaler has yet to launch.
ROLE, VERIFIER = "reshard/role", "verifier"
_HEAD = "node:__internal_head__"  # a resource that only the head has
_ASK_HEAD_SECONDS = 60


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
