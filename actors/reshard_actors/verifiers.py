"""The ranks of a forward check or an eval, as Ray actors that are placed together and fail together."""

import contextlib
import importlib.util
import math
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from reshard.errors import InputError, ReshardError, StorageError
from reshard.forward.frameworks import lacking, needed_frameworks
from reshard.forward.group import RANK_BYTES, Call, Capacity, Label, died
from reshard.forward.rank.device import Host
from reshard_actors.cluster import Node, caller, connect, free_resources, nodes, possible_nodes, wait_seconds
from reshard_actors.logs import counted
from reshard_actors.placement import Bundle, available, bundle, fitting, less_gpus, usable

WAITING_SECONDS = 30.0  # between lines of the log
RELEASE_SECONDS = 5.0  # what the movers held until just now may still show as held


class ObjectShelf:
    """A label is a list, since Ray would replace a bare reference with its value."""

    def put(self, value: Any) -> list[Any]:
        return [ray.put(value)]

    def get(self, label: list[Any]) -> Any:
        return ray.get(label[0])


class Verifier(Host):
    def __init__(self, number: int, on_gpu: bool) -> None:
        gpu = gpu_index(ray.get_gpu_ids()[0]) if on_gpu else None
        super().__init__(number, gpu, ObjectShelf())
        # gloo would advertise the address of the host name, which is often 127.0.1.1.
        if interface := interface_of(ray.util.get_node_ip_address()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    def meeting_point(self) -> str:
        address = ray.util.get_node_ip_address()
        is_ipv6 = ":" in address
        with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET) as probe:
            probe.bind((address, 0))
            port = probe.getsockname()[1]
        host = f"[{address}]" if is_ipv6 else address
        return f"tcp://{host}:{port}"


def gpu_index(given: int | str) -> int:
    """torch's number for the GPU that Ray gave. Ray can be told to leave the others visible."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(str(given)) if visible else int(given)


def interface_of(address: str) -> str | None:
    import psutil  # type: ignore[import-untyped]  # Ray brings its own

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return str(name)
    return None


@contextlib.contextmanager
def ray_group(log: Callable[[str], None], device: str = "auto") -> Iterator["RayGroup"]:
    with connect():
        group = RayGroup(log, device)
        try:
            yield group
        finally:
            group.stop()


class RayGroup:
    def __init__(self, log: Callable[[str], None], device: str = "auto") -> None:
        self._log = log
        self._nested = caller() is not None
        present = nodes()
        possible = possible_nodes()
        if self._nested:  # what is held may be held by the caller, or by something that waits for it
            free = available(present, free_resources())
            taken = sum(node.gpus - int(left.gpus) for node, left in zip(present, free, strict=True))
            present = [replace(node, gpus=int(left.gpus)) for node, left in zip(present, free, strict=True)]
            possible = less_gpus(possible, taken)
            if device == "gpu" and taken and not any(node.gpus for node in (*present, *possible)):
                raise InputError(
                    f"reshard was called in a Ray actor or task, and all {counted(taken, 'GPU')} of the cluster are "
                    "held. Free one, or use --device cpu; or use --executor local for the caller's own."
                )
        self._nodes = usable(present, possible, device)
        self._gpus = any(node.gpus for node in self._nodes)
        self._placement: Any = None
        self._places = 0  # the bundles of that placement
        self._actors: list[Any] = []

    def capacity(self) -> Capacity:
        gpus = sum(node.gpus for node in self._nodes)
        cpus = sum(node.cpus for node in self._nodes)
        memory = sum(node.memory for node in self._nodes)
        idle = 0
        for node in available(self._present(), free_resources()):
            devices = node.gpus if self._gpus else node.cpus
            idle += min(int(devices), int(node.memory // RANK_BYTES))
        if self._gpus:  # those of our own ranks are ours to use again
            idle += self._places
        return Capacity(int(gpus), cpus, int(memory), len(self._nodes), idle)

    def is_ready(self, size: int, megatron: bool) -> bool:
        self._share(size)
        _require_packages(self._present(), megatron)
        return self._fitting_now(1) is not None

    def start(self, size: int, gpus: int) -> int:
        places = gpus or size  # a GPU may serve a rank of each side
        if size <= len(self._actors) and gpus <= self._places:
            return len(self._actors)
        self.stop()
        share = self._share(places)
        among = {"ray.io/node-id": f"in({','.join(node.id for node in self._present())})"}
        # GPUs close together have the fastest links. CPU ranks are spread, to have the memory of every node.
        self._placement = ray.util.placement_group(
            [share] * places,
            "PACK" if self._gpus else "SPREAD",
            bundle_label_selector=None if share.keys() & {"CPU", "GPU"} else [among] * places,
        )
        self._places = places
        each = "".join(f"{share[kind]:g} {kind} and " for kind in ("GPU", "CPU") if kind in share)
        self._await_placement(f"{counted(places, 'rank')} of {each}{RANK_BYTES >> 20} MiB")
        needs = {"num_cpus": share.get("CPU", 0), "num_gpus": share.get("GPU", 0) / math.ceil(size / places)}
        remote = ray.remote(max_restarts=0, **needs)(Verifier)
        for rank in range(size):
            strategy = PlacementGroupSchedulingStrategy(self._placement, rank % places)
            self._actors.append(remote.options(scheduling_strategy=strategy).remote(rank, self._gpus))
        return size

    def meeting_point(self, first: int = 0) -> str:
        return str(self._gather({self._actors[first].meeting_point.remote(): first})[first])

    def run(self, calls: Mapping[int, Call]) -> dict[int, Any]:
        return self._gather({self._actors[rank].call.remote(*call): rank for rank, call in calls.items()})

    def forget(self, labels: Iterable[Label]) -> None:
        """Ray frees an object when its last reference goes."""

    def stop(self) -> None:
        while self._actors:
            ray.kill(self._actors.pop())
        if self._placement is not None:
            ray.util.remove_placement_group(self._placement)
            self._placement = None
        self._places = 0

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

    def _present(self) -> list[Node]:
        """The nodes that are up and could be given a rank."""
        large_enough = [node for node in nodes() if node.memory >= RANK_BYTES]
        if self._gpus:
            return [node for node in large_enough if node.gpus >= 1]
        return [node for node in large_enough if node.cpus]

    def _fitting_now(self, size: int) -> Bundle | None:
        present = self._present()
        free = available(present, free_resources()) if free_resources() else present  # Ray Client cannot tell
        if self._gpus:
            return fitting([node for node in free if node.gpus >= 1], size)
        share = fitting([replace(node, gpus=0) for node in free], size)
        if share is None and self._nested and size <= sum(node.memory // RANK_BYTES for node in free):
            return {"memory": RANK_BYTES}  # the ranks run on CPUs that are held: the caller's are idle meanwhile
        return share

    def _share(self, size: int) -> Bundle:
        """What is free now, where that will do: a holder may never let go."""
        share = bundle(self._nodes, size)
        deadline = time.monotonic() + RELEASE_SECONDS
        all_running = all(node.id for node in self._nodes)  # an autoscaler's nodes have no ids yet
        while True:
            if free_share := self._fitting_now(size):
                return free_share
            if not (self._nested and all_running):
                return share
            if time.monotonic() > deadline:
                gpu = "1 GPU and " if self._gpus else ""
                raise StorageError(
                    f"reshard was called in a Ray actor or task, and the cluster has too little free for "
                    f"{counted(size, 'rank')} of {gpu}{RANK_BYTES >> 20} MiB. Free some, add a "
                    "node, or use --executor local."
                )
            time.sleep(0.2)

    def _await_placement(self, wanted: str) -> None:
        self._log(f"Asking Ray for {wanted}")
        started = time.monotonic()
        timeout = wait_seconds()
        while not self._placement.wait(max(0.1, min(WAITING_SECONDS, started + timeout - time.monotonic()))):
            waited = time.monotonic() - started
            if waited >= timeout:
                self.stop()
                raise StorageError(
                    f"Ray could not place {wanted} at once within {timeout:g} seconds. Run the command again when "
                    "the cluster is less busy, or set RESHARD_WAIT_SECONDS to wait longer."
                )
            self._log(f"Waiting for {wanted}: {waited:.0f} s so far, {timeout:g} s at most")


def _require_packages(candidates: list[Node], megatron: bool) -> None:
    """Ask every node, since any of them may get a rank. One that does not answer is left for its rank to report."""
    if not candidates:
        return
    packages = {"reshard": "reshard", **needed_frameworks(megatron)}

    def missing() -> list[str]:  # nested, so that it is pickled by value and runs where reshard is not installed
        return [package for module, package in packages.items() if importlib.util.find_spec(module) is None]

    task = ray.remote(num_cpus=0, max_retries=0)(missing)
    asked = {}
    for node in candidates:
        on_node = NodeAffinitySchedulingStrategy(node.id, soft=False)
        asked[task.options(scheduling_strategy=on_node).remote()] = node
    ready, late = ray.wait(list(asked), num_returns=len(asked), timeout=wait_seconds())
    for reply in late:
        ray.cancel(reply)
    for reply in ready:
        with contextlib.suppress(ray.exceptions.RayError):
            if absent := ray.get(reply):
                raise lacking(absent, asked[reply].name)
