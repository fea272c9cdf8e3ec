"""How many movers to ask a cluster for, and where."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from actors.cluster import Node
from reshard.errors import InputError


@dataclass(frozen=True)
class Request:
    movers: int
    cpus: float  # for each mover
    avoided: frozenset[str]  # ids of nodes


def size(nodes: Sequence[Node], memory: int, workers: int | None, may_grow: bool) -> Request:
    """What to ask for now. Raises if a cluster that cannot grow could never meet it."""
    usable = [node for node in nodes if node.cpus >= 1 and node.memory >= memory]
    if any(not node.gpus for node in usable):
        usable = [node for node in usable if not node.gpus]
        avoided = frozenset(node.id for node in nodes if node.gpus)
    else:
        avoided = frozenset()

    def room(cpus: float) -> int:
        return sum(int(min(node.cpus / cpus, node.memory / memory)) for node in usable)

    if may_grow:  # what does not fit stays pending, which is the autoscaler's cue
        return Request(workers or max(room(1), 1), 1, avoided)
    if not usable:
        most = max((node.memory for node in nodes if node.cpus >= 1), default=None)
        raise InputError(
            f"A mover needs 1 CPU and {memory >> 20} MiB, and no node of this Ray cluster has that: "
            + (
                "none offers a CPU. Add"
                if most is None
                else f"the largest has {int(most) >> 20} MiB. Lower --memory-per-worker, add"
            )
            + " a node, or use --executor local."
        )
    if workers is None:
        return Request(room(1), 1, avoided)
    for sharing in range(1, 65):  # movers mostly wait for the store, so several can share a CPU
        if room(cpus := math.floor(1000 / sharing) / 1000) >= workers:
            return Request(workers, cpus, avoided)
    raise InputError(
        f"This Ray cluster can never hold {workers} movers of {memory >> 20} MiB: its nodes have room for "
        f"{room(cpus)}. Lower --workers or --memory-per-worker, or add nodes."
    )
