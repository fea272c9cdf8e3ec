"""Show an autoscaler the movers that no node has room for yet."""

from collections.abc import Collection
from typing import Any

import ray

from reshard_actors.cluster import ROLE, VERIFIER


def send(count: int, cpus: float, memory: int, known: Collection[str]) -> Any:
    """An actor whose tasks wait for new nodes, and do nothing there. Killing it withdraws them all in one call."""

    class Scout:  # nested, so that it is pickled by value and runs where reshard is not installed
        def __init__(self, needs: dict[str, Any]) -> None:
            task = ray.remote(max_retries=0, **needs)(lambda: None)
            self._waiting = [task.remote() for _ in range(count)]

    role = {ROLE: f"!{VERIFIER}"}  # ids cannot name a node that is yet to be launched. A label can
    needs = {"num_cpus": cpus, "memory": memory, "label_selector": role | {"ray.io/node-id": f"!in({','.join(known)})"}}
    return ray.remote(num_cpus=0, label_selector=role, scheduling_strategy="DEFAULT")(Scout).remote(needs)
