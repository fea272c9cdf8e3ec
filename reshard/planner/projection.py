"""How long a plan would take on a cluster. A projection, not a measurement: docs/benchmarks.md gives its basis."""

from typing import NamedTuple

from reshard.planner.bundles import calls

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


class Work(NamedTuple):
    read_bytes: int
    write_bytes: int
    decoded_bytes: int  # of output
    units: int
    verify: bool


class Projection(NamedTuple):
    seconds: float
    serial_seconds: float  # in which no byte moves
    limit: str  # what bounds the move


def project(work: Work, cluster: Cluster) -> Projection:
    read, write = work.read_bytes / GB, work.write_bytes / GB
    cpus = min(cluster.nodes * cluster.cpus, max(work.units, 1))

    def bound(cpu: float, down: float, up: float, tasks: int) -> tuple[float, str]:
        return max(
            (cpu / cpus, "CPU"),
            (max(down, up) / (cluster.nodes * cluster.gbit / 8 * LINK_SHARE), "network"),
            ((down + up) / (cpus * CONNECTIONS_A_CPU * CONNECTION_GB), "connections"),
            (tasks * DISPATCH_SECONDS + calls(tasks, cpus) * CALL_SECONDS, "the driver"),
        )

    changing = work.decoded_bytes / GB * DECODE_CPU + write * DIGEST_CPU * work.verify
    moving, limit = bound(read * READ_CPU + write * WRITE_CPU + changing, read, write, work.units)
    # A read-back's tasks are half the size of a unit.
    checking = bound(write * (READ_CPU + DIGEST_CPU), write, 0, 2 * work.units)[0] if work.verify else 0
    serial = START_SECONDS + work.units * PLAN_SECONDS * (1 + work.verify)  # a read-back indexes the target
    return Projection(round(serial + moving + checking, 1), round(serial, 1), limit)
