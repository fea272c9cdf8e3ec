"""1 to 8 Ray actors on a store with 30 ms of latency and a rate limit on each connection. Each has the same work."""

import functools
import re
import threading
import time

from benchmarks import synthetic
from benchmarks.harness import Bench, Run, convert, moving_seconds, timed
from tests.support.minio import s3_server
from tests.support.presets import PRESETS
from tests.support.proxy import FaultProxy, Request
from tests.support.ray_cluster import grow, ray_cluster

LATENCY = 0.03
WINDOW = 8.0  # seconds: two units, read and written
RATE = 8e6  # bytes a second: low enough for two cores to carry eight actors, the proxy and MinIO
ACTORS = (1, 2, 4, 8)
# A layer is just under one unit of a 128 MiB worker.
SIZES = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 4608, "vocab_size": 128}


class Throttle:
    """Holds each request for as long as a slow connection would, and notes when it did."""

    def __init__(self) -> None:
        self.transfers: list[tuple[float, float]] = []

    def __call__(self, request: Request) -> threading.Event:
        """The proxy runs a rule under its lock, and waits for the returned event outside it."""
        wanted = re.search(r"(\d+)-(\d+)", {k.lower(): v for k, v in request.headers.items()}.get("range", ""))
        seconds = (request.size + (int(wanted[2]) - int(wanted[1]) if wanted else 0)) / RATE
        start, passed = time.monotonic() + LATENCY, threading.Event()
        self.transfers.append((start, start + seconds))
        threading.Timer(LATENCY + seconds, passed.set).start()
        return passed

    def sustained(self) -> float:
        """Bytes a second in the best WINDOW. Actors take seconds to start on two cores, and that is left out."""
        busy = (
            sum(max(min(stop, at + WINDOW) - max(start, at), 0) for start, stop in self.transfers)
            for at, _ in self.transfers
        )
        return max(busy) * RATE / WINDOW


def run(bench: Bench) -> None:
    (bench.scratch / "minio").mkdir()
    with s3_server(bench.scratch / "minio") as server, FaultProxy(server) as proxy, ray_cluster() as cluster:
        grow(cluster, cpus=max(ACTORS))
        bucket = server.new_bucket()
        for actors in ACTORS:
            config = PRESETS["llama-3.1-405b"] | SIZES | {"num_hidden_layers": 6 * actors}
            bucket.upload(synthetic.save(bench.scratch / str(actors), config, sparse=False), str(actors))

        def job(actors: int) -> Run:
            bucket.empty("out")
            flags = ["--executor", "ray", "--workers", actors, "--memory-per-worker", "128MiB"]
            command = convert(f"{bucket.url}/{actors}", f"{bucket.url}/out", "megatron", *flags)
            proxy.rule = throttle = Throttle()
            run = timed(command, AWS_ENDPOINT_URL=f"http://127.0.0.1:{proxy.server_port}")
            return run | {"sustained": throttle.sustained()}

        bench.interleave({str(actors): functools.partial(job, actors) for actors in ACTORS})
    for actors in ACTORS[1:]:
        sustained = bench.ratio(str(actors), "1", "sustained")
        bench.figure(f"{actors} actors, share of linear once started", sustained / actors, at_least=0.85)
        overall = bench.ratio(str(actors), "1", lambda run: run["printed"]["write_bytes"] / moving_seconds(run))
        bench.figure(f"{actors} actors, share of linear with start and tail", overall / actors)
