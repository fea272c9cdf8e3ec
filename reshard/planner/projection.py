"""How long a plan would take on a cluster. A projection, not a measurement: docs/benchmarks.md gives its basis."""

from typing import NamedTuple

GB = 1e9
# CPU seconds for each GB, measured on one machine by benchmarks/.
READ_CPU, WRITE_CPU, DEQUANTISE_CPU, DIGEST_CPU = 1.2, 1.2, 0.8, 0.4
START_SECONDS = 5.0  # actors, on a cluster that is already up
SERIAL_SECONDS_A_UNIT = 0.0005  # index, plan, dispatch and publish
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
    dequantised_bytes: int  # of output
    units: int
    verify: bool


class Projection(NamedTuple):
    seconds: float
    serial_seconds: float
    limit: str  # what bounds the parallel part


def project(work: Work, cluster: Cluster) -> Projection:
    read, write = work.read_bytes / GB, work.write_bytes / GB
    moving = (
        read * READ_CPU + write * (WRITE_CPU + DIGEST_CPU * work.verify) + work.dequantised_bytes / GB * DEQUANTISE_CPU
    )
    passes = [(moving, read, write), *[(write * (READ_CPU + DIGEST_CPU), write, 0.0)] * work.verify]
    cpus = min(cluster.nodes * cluster.cpus, max(work.units, 1))
    link = cluster.nodes * cluster.gbit / 8 * LINK_SHARE
    bounds = [
        max(
            (cpu / cpus, "CPU"),
            (max(down, up) / link, "network"),
            ((down + up) / (cpus * CONNECTIONS_A_CPU * CONNECTION_GB), "connections"),
        )
        for cpu, down, up in passes
    ]
    serial = START_SECONDS + work.units * SERIAL_SECONDS_A_UNIT * len(passes)
    return Projection(round(serial + sum(seconds for seconds, _ in bounds), 1), round(serial, 1), bounds[0][1])
