"""Which nodes the ranks of a forward check are planned for, and what each rank asks of Ray."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard.errors import InputError
from reshard.forward.group import RANK_BYTES, RANKS_PER_CORE
from reshard_actors.cluster import Node
from reshard_actors.sizing import cpu_share

Bundle = dict[str, float]
MOST_SHARING = 2 * RANKS_PER_CORE  # both sides of a check may have that many


def usable(present: Sequence[Node], possible: Sequence[Node], device: str = "auto") -> list[Node]:
    """The nodes to plan for: all GPUs that the cluster has or may add, or else the CPUs that it has, or may add."""
    candidates = []
    if device != "cpu":
        most_gpus = max(present, possible, key=lambda nodes: sum(node.gpus for node in nodes))
        candidates.append([node for node in most_gpus if node.gpus >= 1])
    if device != "gpu":
        candidates.append([replace(node, gpus=0) for node in present if node.cpus])
        candidates.append([replace(node, gpus=0) for node in possible if node.cpus])
    for nodes in candidates:
        if large_enough := [node for node in nodes if node.memory >= RANK_BYTES]:
            return large_enough
    needed, remedy = {
        "auto": ("a GPU or a CPU", "use --executor local"),
        "gpu": ("a GPU with --device gpu", "list its type in RESHARD_NODE_TYPES, or use --device cpu"),
        "cpu": ("a CPU", "use --executor local"),
    }[device]
    raise InputError(
        f"A rank needs {needed}, and {RANK_BYTES >> 20} MiB of memory. No node of this Ray cluster offers that, "
        f"and its autoscaler lists none that would. Add a node, or {remedy}."
    )


def bundle(nodes: Sequence[Node], size: int) -> Bundle:
    """What each rank asks for. Raises if these nodes could never hold them all."""
    if share := fitting(nodes, size):
        return share
    if any(node.gpus for node in nodes):
        gpus = _room(nodes, "gpus", 1)
        raise InputError(f"{size} ranks need {size} GPUs, and this cluster can have {gpus}. Use a smaller layout.")
    raise InputError(
        f"This Ray cluster can never hold {size} ranks: its CPUs and memory have room for "
        f"{_room(nodes, 'cpus', MOST_SHARING)}. Use a smaller layout, or add nodes."
    )


def fitting(nodes: Sequence[Node], size: int) -> Bundle | None:
    """The largest share with which these nodes hold every rank."""
    if any(node.gpus for node in nodes):
        return {"GPU": 1, "memory": RANK_BYTES} if size <= _room(nodes, "gpus", 1) else None
    for sharing in range(1, MOST_SHARING + 1):
        if size <= _room(nodes, "cpus", sharing):
            return {"CPU": cpu_share(sharing), "memory": RANK_BYTES}
    return None


def available(nodes: Sequence[Node], free: Mapping[str, Mapping[str, float]]) -> list[Node]:
    """The nodes with only what nobody holds. Ray leaves out a resource of which nothing is free."""
    free_parts = []
    for node in nodes:
        left = free.get(node.id, {})
        free_parts.append(replace(node, cpus=left.get("CPU", 0), gpus=left.get("GPU", 0), memory=left.get("memory", 0)))
    return free_parts


def less_gpus(nodes: Sequence[Node], taken: float) -> list[Node]:
    """An autoscaler's nodes without this many GPUs, which those of them that run already have given away."""
    left = []
    for node in nodes:
        left.append(replace(node, gpus=max(0, node.gpus - taken)))
        taken = max(0, taken - node.gpus)
    return left


def _room(nodes: Sequence[Node], kind: str, sharing: int) -> int:
    return sum(min(int(getattr(node, kind) * sharing), int(node.memory // RANK_BYTES)) for node in nodes)
