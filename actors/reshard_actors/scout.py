"""Show an autoscaler the movers that no node has room for yet."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import ray

from reshard_actors.cluster import ROLE, VERIFIER


class Demand(NamedTuple):
    movers: int
    cpus: float  # for each
    memory: int
    known_nodes: Sequence[str]  # the ids of those that have no room


def send(demand: Demand) -> Any:
    """An actor whose tasks wait for new nodes, and do nothing there. Killing it withdraws them all in one call."""

    class Scout:  # nested, so that it is pickled by value and runs where reshard is not installed
        def __init__(self, count: int, needs: dict[str, Any]) -> None:
            task = ray.remote(max_retries=0, **needs)(lambda: None)
            self._waiting = [task.remote() for _ in range(count)]

    no_verifier = {ROLE: f"!{VERIFIER}"}  # ids cannot name a node that is yet to be launched. A label can
    new_node = {"ray.io/node-id": f"!in({','.join(demand.known_nodes)})"}
    needs = {"num_cpus": demand.cpus, "memory": demand.memory, "label_selector": no_verifier | new_node}
    remote = ray.remote(num_cpus=0, label_selector=no_verifier, scheduling_strategy="DEFAULT")(Scout)
    return remote.remote(demand.movers, needs)
