"""How many movers to ask a cluster for, and where."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from reshard.errors import InputError
from reshard_actors.cluster import ROLE, VERIFIER, Caller, Node

MOST_ON_A_CPU = 64  # movers mostly wait for the store, so several can share a CPU


@dataclass(frozen=True)
class ClusterState:
    """What a cluster has for us."""

    nodes: Sequence[Node]
    may_grow: bool = False
    possible: Sequence[Node] = ()
    free: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # CPUs and memory by node id; else all
    caller: Caller | None = None


@dataclass(frozen=True)
class MoverRequest:
    movers: int  # that ask Ray for resources
    cpus: float  # for each of those
    avoided: frozenset[str]  # ids of nodes
    on_caller: int = 0  # more movers, which use the CPUs of the caller while it waits for them


def size(state: ClusterState, memory: int, workers: int | None) -> MoverRequest:
    """What to ask for now. Raises if the cluster could never meet it.

    A mover that does not fit stays pending, and the autoscaler adds a node for it. So none is asked for by accident.
    """
    usable = [node for node in state.nodes if _fits(node, memory)]
    avoided = frozenset[str]()
    if any(not node.gpus for node in usable):
        usable = [node for node in usable if not node.gpus]
        avoided = frozenset(node.id for node in state.nodes if node.gpus and not node.reserved)
    caller_room = _room_on_caller(state, memory)
    on_caller = 0
    if state.caller:
        on_caller = min(max(int(state.caller.cpus), 1), caller_room, workers or caller_room)
    free = [_free_part(node, state, on_caller * memory) for node in usable]

    if not (usable or on_caller) and not _may_appear(state, memory):
        raise _no_node([*state.nodes, *state.possible], memory)
    if state.may_grow:
        movers = _on_growing(state.possible, usable, free, memory, workers, on_caller)
        return MoverRequest(movers, 1, avoided, on_caller)
    if workers is None:
        return MoverRequest(max(_room(free, memory), _fewest(on_caller)), 1, avoided, on_caller)
    if on_caller:  # what is busy may be the caller's own placement group, which is not freed before we return
        movers = min(workers - on_caller, _room(free, memory))
        if workers - movers <= caller_room:
            return MoverRequest(movers, 1, avoided, workers - movers)
        raise InputError(
            f"Called inside a Ray actor or task, {workers} movers of {memory >> 20} MiB do not fit: its node and the "
            f"free CPUs have room for {movers + caller_room}. Lower --workers or --memory-per-worker, or add nodes."
        )
    for nodes in (free, usable):
        for sharing in range(1, MOST_ON_A_CPU + 1):
            cpus = cpu_share(sharing)
            if _room(nodes, memory, cpus) >= workers:
                return MoverRequest(workers, cpus, avoided)
    raise InputError(
        f"This Ray cluster can never hold {workers} movers of {memory >> 20} MiB: its nodes have room for "
        f"{_room(usable, memory, cpus)}. Lower --workers or --memory-per-worker, or add nodes."
    )


def spread(
    state: ClusterState, request: MoverRequest, memory: int, started: Mapping[str, int], asked: Mapping[str, int]
) -> dict[str, int]:
    """Each node's share of the request. On a cluster that may grow, what finds no free room is left out.

    Movers stay where they have started, and then where they were asked for.
    """
    nodes = [node for node in state.nodes if _fits(node, memory) and node.id not in request.avoided]
    caller_memory = request.on_caller * memory
    free = {node.id: _room([_free_part(node, state, caller_memory)], memory, request.cpus) for node in nodes}
    limits_in_turn = [{node: min(asked.get(node, 0), room) for node, room in free.items()}, free]
    if not state.may_grow:  # the rest wait for what is busy
        limits_in_turn.append({node.id: _room([node], memory, request.cpus) for node in nodes})
    quotas = Counter(started)
    left = request.movers - quotas.total()
    for limits in limits_in_turn:
        while left > 0:
            with_room = [node for node, limit in limits.items() if quotas[node] < limit]
            if not with_room:
                break
            emptiest = sorted(with_room, key=quotas.__getitem__)[:left]
            quotas.update(emptiest)
            left -= len(emptiest)
    return {node: quota for node, quota in quotas.items() if quota > 0}


def has_room(state: ClusterState, request: MoverRequest, memory: int) -> bool:
    """Whether a mover can start without waiting for anybody."""
    free = [_free_part(node, state, 0) for node in state.nodes if not node.reserved and node.id not in request.avoided]
    return bool(request.on_caller or _room(free, memory, request.cpus))


def cpu_share(sharing: int) -> float:
    """What each of this many actors asks for, to share one CPU. It is rounded down, so that they all fit."""
    return math.floor(1000 / sharing) / 1000


def _on_growing(
    possible: Sequence[Node],
    usable: Sequence[Node],
    free: Sequence[Node],
    memory: int,
    workers: int | None,
    on_caller: int,
) -> int:
    """How many movers to ask a cluster with an autoscaler for."""
    launchable = [node for node in possible if _fits(node, memory) and not node.gpus]
    if workers:
        wanted = workers - on_caller
    elif _room(free, memory) or on_caller:
        wanted = _room(free, memory)
    else:
        wanted = min((_room([node], memory) for node in launchable), default=1)  # one node's worth
    if not launchable or not all(node.cpus for node in possible):  # a type that names no CPUs may have any number
        return wanted
    # Past the CPU node types' total, the autoscaler would turn to GPU nodes. Those that run count by what is free.
    launched = [node for node in usable if not node.gpus and not node.head]
    most = _room(free, memory) + max(_room(launchable, memory) - _room(launched, memory), 0)
    return min(wanted, max(most, _fewest(on_caller)))


def _fewest(on_caller: int) -> int:
    """The fewest movers to ask Ray for: a job needs one, unless it has some on its caller."""
    return 0 if on_caller else 1


def _room_on_caller(state: ClusterState, memory: int) -> int:
    for node in state.nodes:
        if state.caller and node.id == state.caller.node and node.cpus:
            return int(node.memory // memory)
    return 0


def _fits(node: Node, memory: int) -> bool:
    return node.cpus >= 1 and node.memory >= memory and not node.reserved


def _room(nodes: Iterable[Node], memory: int, cpus: float = 1) -> int:
    return sum(int(min(node.cpus / cpus, node.memory / memory)) for node in nodes)


def _free_part(node: Node, state: ClusterState, caller_memory: int) -> Node:
    cpus, memory = state.free.get(node.id, (node.cpus, node.memory))
    most_cpus = node.cpus
    most_memory = node.memory
    if state.caller and state.caller.node == node.id:  # Ray shows a waiting task's CPUs as free, but movers use them
        most_cpus = node.cpus - state.caller.cpus
        most_memory = node.memory - caller_memory
    return dataclasses.replace(node, cpus=min(cpus, most_cpus), memory=min(memory, most_memory))


def _may_appear(state: ClusterState, memory: int) -> bool:
    """RESHARD_NODE_TYPES may list the GPU nodes alone, so only a list with CPU nodes is taken as complete."""
    complete = all(node.cpus for node in state.possible) and any(not node.gpus for node in state.possible)
    return state.may_grow and (not complete or any(_fits(node, memory) for node in state.possible))


def _no_node(nodes: Sequence[Node], memory: int) -> InputError:
    if sizes := [node.memory for node in nodes if node.cpus >= 1 and not node.reserved]:
        advice = f"the largest has {int(max(sizes)) >> 20} MiB. Lower --memory-per-worker, add"
    elif any(node.reserved for node in nodes):
        advice = f"those with CPUs are labelled {ROLE}={VERIFIER}. Add"
    else:
        advice = "none offers a CPU. Add"
    return InputError(
        f"A mover needs 1 CPU and {memory >> 20} MiB, and no node of this Ray cluster has that: {advice} a node, "
        "or use --executor local."
    )
