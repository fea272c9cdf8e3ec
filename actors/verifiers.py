"""The ranks of a forward check or an eval, as Ray actors that are placed together and fail together."""

import contextlib
import math
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.cluster import Node, connect, nodes, possible_nodes, wait_seconds
from reshard.errors import InputError, ReshardError, StorageError
from reshard.forward.device import Host
from reshard.forward.group import RANK_BYTES, RANKS_PER_CORE, Call, Capacity, died


class Verifier(Host):
    def meeting_point(self) -> str:
        address = ray.util.get_node_ip_address()
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
            return f"tcp://{f'[{address}]' if ':' in address else address}:{probe.getsockname()[1]}"


@contextlib.contextmanager
def ray_group(log: Callable[[str], None]) -> Iterator["RayGroup"]:
    with connect():
        group = RayGroup(log)
        try:
            yield group
        finally:
            group.stop()


class RayGroup:
    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._nodes = usable(nodes(), possible_nodes())
        self._placement: Any = None
        self._actors: list[Any] = []

    def capacity(self) -> Capacity:
        gpus, cpus, memory = (sum(getattr(node, kind) for node in self._nodes) for kind in ("gpus", "cpus", "memory"))
        return Capacity(int(gpus), cpus, int(memory), len(self._nodes))

    def start(self, size: int) -> int:
        if size <= len(self._actors):
            return len(self._actors)
        self.stop()
        share = bundle(self._nodes, size)
        gpus = "GPU" in share
        # GPUs close together have the fastest links. CPU ranks are spread, to have the memory of every node.
        self._placement = ray.util.placement_group([share] * size, "PACK" if gpus else "SPREAD")
        wanted = f"{size} rank{'s' * (size > 1)} of {'1 GPU' if gpus else format(share['CPU'], 'g') + ' CPU'}"
        self._log(f"Asking Ray for {wanted}")
        if not self._placement.wait(wait_seconds()):
            self.stop()
            raise StorageError(
                f"Ray could not place {wanted} at once within {wait_seconds():g} seconds. Run the command again when "
                "the cluster is less busy, or set RESHARD_WAIT_SECONDS to wait longer."
            )
        remote = ray.remote(num_cpus=share.get("CPU", 0), num_gpus=int(gpus), max_restarts=0)(Verifier)
        for rank in range(size):
            seat = PlacementGroupSchedulingStrategy(self._placement, rank)
            self._actors.append(remote.options(scheduling_strategy=seat).remote(rank, 0 if gpus else None))
        return size

    def meeting_point(self) -> str:
        return str(self._gather({self._actors[0].meeting_point.remote(): 0})[0])

    def run(self, calls: Mapping[int, Call]) -> dict[int, Any]:
        return self._gather({self._actors[rank].call.remote(*call): rank for rank, call in calls.items()})

    def stop(self) -> None:
        while self._actors:
            ray.kill(self._actors.pop())
        if self._placement is not None:
            ray.util.remove_placement_group(self._placement)
            self._placement = None

    def _gather(self, waiting: dict[Any, int]) -> dict[int, Any]:
        answers = {}
        while waiting:
            (ready,), _ = ray.wait(list(waiting))
            rank = waiting.pop(ready)
            try:
                answers[rank] = ray.get(ready)
            except ray.exceptions.RayError as error:
                self.stop()
                raise StorageError(f"{died(rank)} Ray says: {str(error)[-300:]}") from error
            if isinstance(answers[rank], ReshardError):
                self.stop()  # the others may be waiting for this one in a collective
                raise answers[rank]
        return dict(sorted(answers.items()))


def usable(present: Sequence[Node], possible: Sequence[Node]) -> list[Node]:
    """The nodes to plan for: all GPUs that the cluster has or may add, or else the CPUs that it has, or may add."""
    most_gpus = max(present, possible, key=lambda found: sum(node.gpus for node in found))
    for candidates in ([node for node in most_gpus if node.gpus >= 1], present, possible):
        if found := [node for node in candidates if (node.gpus or node.cpus) and node.memory >= RANK_BYTES]:
            return found
    raise InputError(
        f"A rank needs a GPU or a CPU, and {RANK_BYTES >> 20} MiB of memory. No node of this Ray cluster offers that, "
        "and its autoscaler lists none that would. Add a node, or use --executor local."
    )


def bundle(found: Sequence[Node], size: int) -> dict[str, float]:
    """What each rank asks for. Raises if these nodes could never hold them all."""
    if gpus := sum(int(node.gpus) for node in found):
        if size <= gpus:
            return {"GPU": 1}
        raise InputError(f"{size} ranks need {size} GPUs, and this cluster can have {gpus}. Use a smaller layout.")
    for sharing in range(1, RANKS_PER_CORE + 1):
        room = sum(min(int(node.cpus * sharing), int(node.memory // RANK_BYTES)) for node in found)
        if size <= room:
            return {"CPU": math.floor(1000 / sharing) / 1000, "memory": RANK_BYTES}
    raise InputError(
        f"This Ray cluster can never hold {size} ranks: its CPUs and memory have room for {room}. "
        "Use a smaller layout, or add nodes."
    )
