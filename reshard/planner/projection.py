"""How long a plan would take on a cluster. A projection, not a measurement: docs/benchmarks.md gives its basis."""

import math
from typing import Any, NamedTuple

from reshard.dtypes import SIZE
from reshard.planner.plan import Costs, Plan

GB = 1e9
# Measured on one machine by benchmarks/: CPU seconds for each GB, and the driver's for each unit and each call.
READ_CPU, WRITE_CPU, DECODE_CPU, DIGEST_CPU = 1.8, 1.8, 0.9, 0.5
PLAN_SECONDS, DISPATCH_SECONDS, CALL_SECONDS = 0.0004, 0.0005, 0.00065
# Assumed.
START_SECONDS = 5.0  # for actors, on a cluster that is already up
LINK_SHARE = 0.8  # of a node's nominal bandwidth, in each direction
CONNECTION_GB = 0.09  # a second, for one request to an object store
CONNECTIONS_A_CPU = 2


class Cluster(NamedTuple):
    nodes: int
    cpus: int  # on each node
    gbit: float  # each node's network


def project(plan: Plan, costs: Costs, verify: bool, cluster: Cluster) -> dict[str, Any]:
    """With the cluster: the seconds, those in which no byte moves, and what limits the move."""
    read, write, units = costs.read_bytes / GB, costs.write_bytes / GB, len(plan.units)
    decoded = sum(math.prod(shape) * SIZE[op.dtype] for op, shape in plan.changed().values()) / GB
    cpus = min(cluster.nodes * cluster.cpus, max(units, 1))

    def bound(cpu: float, down: float, up: float, tasks: int) -> tuple[float, str]:
        return max(
            (cpu / cpus, "CPU"),
            (max(down, up) / (cluster.nodes * cluster.gbit / 8 * LINK_SHARE), "network"),
            ((down + up) / (cpus * CONNECTIONS_A_CPU * CONNECTION_GB), "connections"),
            (tasks * DISPATCH_SECONDS, "the driver"),
        )

    changing = decoded * DECODE_CPU + write * DIGEST_CPU * verify
    moving, limit = bound(read * READ_CPU + write * WRITE_CPU + changing, read, write, units)
    # A read-back's tasks are half the size of a unit.
    checking = bound(write * (READ_CPU + DIGEST_CPU), write, 0, 2 * units)[0] if verify else 0
    serial = START_SECONDS + units * PLAN_SECONDS * (1 + verify)  # a read-back indexes the target
    return cluster._asdict() | {
        "seconds": round(serial + moving + checking, 1),
        "serial_seconds": round(serial, 1),
        "limit": limit,
    }
