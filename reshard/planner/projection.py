"""How long a plan would take on a cluster. It is a projection: docs/contributing/benchmarks.md gives its basis."""

import math
from typing import Any, NamedTuple

from reshard.dtypes import SIZE
from reshard.ops.base import Copy
from reshard.planner.budget import CONNECTIONS, Lanes
from reshard.planner.plan import Costs, Plan
from reshard.planner.reads import MAX_REQUEST

GB = 1e9
CPU_BYTES = 2 << 30  # a node's memory for each CPU, assumed

# Assumed. Those of the store and of Ray are their makers' figures.
CONNECTION_RATE = 90e6  # bytes a second, for one request to an object store
REQUEST_SECONDS = 0.03  # until a request's first byte
NETWORK_SHARE = 0.8  # of a node's nominal bandwidth that can be used, in each direction
START_SECONDS = 5.0  # for the first actors, on a cluster that is already up
ACTORS_A_SECOND = 660
LANE_SHARE = 0.9  # of the time, a worker's scarcest buffers are in use. Tasks also wait for each other

# Measured on one machine by benchmarks/: a mover's CPU-seconds for each GB, over TLS.
READ_CPU = 1.0
WRITE_CPU = 1.0
CHANGE_CPU = 0.12
DIGEST_CPU = 0.1
# And seconds for each task: the driver's before a byte moves and meanwhile, and a supervisor's.
PLAN_SECONDS = 0.00005
DISPATCH_SECONDS = 0.00003
SUPERVISE_SECONDS = 0.0002
# The driver's requests in sequence: for any job, and for each file, of which it asks about 16 at a time.
JOB_ROUND_TRIPS = 20
FILE_ROUND_TRIPS = 1 / 16


class Store(NamedTuple):
    """How an object store behaves. The defaults are S3 at its best, with a prefix that it has split already."""

    download_rate: float = CONNECTION_RATE
    upload_rate: float = CONNECTION_RATE
    read_seconds: float = REQUEST_SECONDS
    write_seconds: float = REQUEST_SECONDS
    reads_a_second: float = math.inf
    writes_a_second: float = math.inf
    straggling_share: float = 0  # of uploads
    straggling_seconds: float = 0


BEST_STORE = Store()
# A new prefix of S3, and the uploads that AWS's own client plans on.
WORST_STORE = Store(
    upload_rate=50e6,
    write_seconds=0.2,
    reads_a_second=5500,
    writes_a_second=3500,
    straggling_share=0.001,
    straggling_seconds=5,
)


class Cluster(NamedTuple):
    nodes: int
    cpus: int  # on each node
    gbit: float  # each node's network


class _Transfers(NamedTuple):
    """Bytes that go one way."""

    size: float = 0
    requests: float = 0
    turns: float = 0  # batches or units. The requests of one go side by side

    def seconds(self, rate: float, latency: float) -> float:
        """For how long they hold lanes, in all."""
        if not self.requests:
            return 0
        side_by_side = min(max(self.requests / self.turns, 1), CONNECTIONS)
        return (self.size / rate + self.requests * latency) / side_by_side


class _Work(NamedTuple):
    lanes: Lanes
    tasks: int
    computing: float  # CPU-seconds, but for those of the store's client
    reads: _Transfers = _Transfers()
    writes: _Transfers = _Transfers()
    reads_back: _Transfers = _Transfers()


class _Time(NamedTuple):
    seconds: float
    limit: str  # the resource that bounds it


def project(
    plan: Plan, costs: Costs, verify: bool, cluster: Cluster, best: Store = BEST_STORE, worst: Store = WORST_STORE
) -> dict[str, Any]:
    """The cluster, with the range of seconds that the plan would take there, and what limits the move at each end."""
    work = _conversion(plan, costs, verify)
    starting = START_SECONDS + work.tasks * PLAN_SECONDS
    # A file of the source has a header. One in parts is begun, and looked at for stray uploads.
    round_trips = JOB_ROUND_TRIPS + (len(plan.source.files) + 2 * len(plan.parts)) * FILE_ROUND_TRIPS
    serial = starting + round_trips * best.read_seconds  # in which no byte moves
    quickest = _moving(work, cluster, best)
    slowest = _moving(work, cluster, worst)
    least = serial + quickest.seconds
    # At best the first movers carry the work while the others start.
    most = starting + round_trips * worst.read_seconds + _movers(work, cluster) / ACTORS_A_SECOND + slowest.seconds
    return {
        "nodes": cluster.nodes,
        "cpus": cluster.cpus,
        "gbit": cluster.gbit,
        "seconds": round((least + most) / 2, 1),
        "least_seconds": round(least, 1),
        "most_seconds": round(most, 1),
        "serial_seconds": round(serial, 1),
        "limit": quickest.limit,
        "worst_limit": slowest.limit,
    }


def read_back(plan: Plan, cluster: Cluster) -> dict[str, Any]:
    """What the read-back reads, on the movers, and the seconds that it would take alone."""
    reads = _reads_back(plan)
    work = _Work(plan.lanes(with_copies=False), len(plan.units), reads.size / GB * DIGEST_CPU, reads_back=reads)
    least, most = (_moving(work, cluster, store).seconds for store in (BEST_STORE, WORST_STORE))
    return {"read_bytes": reads.size, "seconds": round((least + most) / 2, 1)}


def _conversion(plan: Plan, costs: Costs, verify: bool) -> _Work:
    units = len(plan.units)
    batches = max(costs.read_bytes / plan.budget.reads, units)
    work = _Work(
        lanes=plan.lanes(with_copies=False),
        tasks=units,
        computing=_computed_bytes(plan) / GB * CHANGE_CPU,
        reads=_Transfers(costs.read_bytes, costs.read_requests, batches),
        writes=_Transfers(costs.write_bytes, costs.write_requests, units),
    )
    if not verify:
        return work
    digesting = 2 * costs.write_bytes / GB * DIGEST_CPU
    return work._replace(tasks=2 * units, computing=work.computing + digesting, reads_back=_reads_back(plan))


def _reads_back(plan: Plan) -> _Transfers:
    batches = sum(math.ceil(size / plan.budget.reads) for size in plan.sizes.values())
    size = sum(plan.sizes.values())
    return _Transfers(size, batches * math.ceil(size / batches / MAX_REQUEST), batches)


def _computed_bytes(plan: Plan) -> int:
    """The size of the tensors that are not copies."""
    total = 0
    for (op, shape), count in plan.recipes.counted():
        if not isinstance(op, Copy):
            total += math.prod(shape) * SIZE[op.dtype] * count
    return total


def _movers(work: _Work, cluster: Cluster) -> int:
    return min(cluster.nodes * cluster.cpus, max(work.tasks, 1))


def _moving(work: _Work, cluster: Cluster, store: Store) -> _Time:
    """The time that the slowest resource needs, and then that for the last unit to pass through."""
    movers = _movers(work, cluster)
    down = work.reads.size + work.reads_back.size
    up = work.writes.size
    reading = work.reads.seconds(store.download_rate, store.read_seconds) + work.computing
    writing = work.writes.seconds(store.upload_rate, store.write_seconds)
    reading_back = work.reads_back.seconds(store.download_rate, store.read_seconds)
    lanes = work.lanes
    in_lanes = max(
        (reading + reading_back) / lanes.readers,
        (reading + writing) / lanes.writers,  # a unit holds its outputs while it reads
        (reading + writing + reading_back) / lanes.tasks,
    )
    read_requests = work.reads.requests + work.reads_back.requests
    bound = max(
        _Time((down / GB * READ_CPU + up / GB * WRITE_CPU + work.computing) / movers, "CPU"),
        _Time(max(down, up) / (cluster.nodes * cluster.gbit * GB / 8 * NETWORK_SHARE), "network"),
        _Time(in_lanes / (movers * LANE_SHARE), "connections"),
        _Time(max(read_requests / store.reads_a_second, work.writes.requests / store.writes_a_second), "requests"),
        _Time(work.tasks * SUPERVISE_SECONDS / cluster.nodes, "the supervisors"),
        _Time(work.tasks * DISPATCH_SECONDS, "the driver"),
    )
    last_unit = (reading + writing + reading_back) / (work.writes.turns or work.tasks)
    # Only a straggler among the last uploads holds the job up.
    last_uploads = min(work.writes.requests, movers * lanes.writers)
    straggling = min(last_uploads * store.straggling_share, 1) * store.straggling_seconds
    return bound._replace(seconds=bound.seconds + last_unit + straggling)
