"""How long a plan would take on a cluster. A projection, not a measurement: docs/benchmarks.md gives its basis."""

import math
from typing import Any, NamedTuple

from reshard.dtypes import SIZE
from reshard.ops.base import Copy
from reshard.planner.plan import Costs, Plan

GB = 1e9
CPU_BYTES = 2 << 30  # a node's memory for each CPU, assumed


class Rates(NamedTuple):
    # Measured on one machine by benchmarks/: a mover's CPU-seconds for each GB, over TLS.
    read: float = 1.0
    write: float = 1.0
    change: float = 0.12
    digest: float = 0.1
    # And seconds for each unit: the driver's before a byte moves and meanwhile, and a supervisor's.
    plan: float = 0.00005
    dispatch: float = 0.00003
    supervise: float = 0.0002
    # Assumed.
    start: float = 5.0  # seconds for actors, on a cluster that is already up
    link_share: float = 0.8  # of a node's nominal bandwidth, in each direction
    connection: float = 0.09  # GB a second, for one request to an object store
    connections: float = 2  # in use for each mover


class Cluster(NamedTuple):
    nodes: int
    cpus: int  # on each node
    gbit: float  # each node's network
    rates: Rates = Rates()


def project(plan: Plan, costs: Costs, verify: bool, cluster: Cluster) -> dict[str, Any]:
    """The cluster, with the seconds that the plan would take there, and what limits the move."""
    read = costs.read_bytes / GB
    write = costs.write_bytes / GB
    units = len(plan.units)
    rates = cluster.rates
    downloaded = read
    tasks = units
    cpu = write * rates.write + _computed_bytes(plan) / GB * rates.change
    if verify:  # the read-back follows the writes
        downloaded += write
        tasks += units
        cpu += 2 * write * rates.digest
    cpu += downloaded * rates.read
    moving, limit = _bound(cluster, cpu, downloaded, write, tasks)
    serial = rates.start + tasks * rates.plan  # in which no byte moves
    return {
        "nodes": cluster.nodes,
        "cpus": cluster.cpus,
        "gbit": cluster.gbit,
        "seconds": round(serial + moving, 1),
        "serial_seconds": round(serial, 1),
        "limit": limit,
    }


def _computed_bytes(plan: Plan) -> int:
    """The size of the tensors that are not copies."""
    total = 0
    for (op, shape), count in plan.recipes.counted():
        if not isinstance(op, Copy):
            total += math.prod(shape) * SIZE[op.dtype] * count
    return total


def read_back(plan: Plan, cluster: Cluster) -> dict[str, Any]:
    """What the read-back reads, on the movers, and the seconds that it would take alone."""
    size = sum(plan.sizes.values())
    rates = cluster.rates
    seconds, _ = _bound(cluster, size / GB * (rates.read + rates.digest), size / GB, 0, len(plan.units))
    return {"read_bytes": size, "seconds": round(seconds, 1)}


def _bound(cluster: Cluster, cpu: float, down: float, up: float, tasks: int) -> tuple[float, str]:
    """The seconds that the slowest resource needs, and its name. `cpu` is in seconds, and `down` and `up` in GB."""
    cpus = min(cluster.nodes * cluster.cpus, max(tasks, 1))
    rates = cluster.rates
    return max(
        (cpu / cpus, "CPU"),
        (max(down, up) / (cluster.nodes * cluster.gbit / 8 * rates.link_share), "network"),
        ((down + up) / (cpus * rates.connections * rates.connection), "connections"),
        (tasks * rates.supervise / cluster.nodes, "the supervisors"),
        (tasks * rates.dispatch, "the driver"),
    )
