"""1 to 8 Ray actors on a store with 30 ms of latency and a rate limit on each connection. Each has the same work."""

import functools
import re
import time

from benchmarks import synthetic
from benchmarks.harness import Bench, Run, convert, moving_seconds, timed
from tests.support.minio import s3_server
from tests.support.presets import PRESETS
from tests.support.proxy import FaultProxy, Request
from tests.support.ray_cluster import grow, ray_cluster

LATENCY = 0.03
RATE = 4e6  # bytes a second: low enough for two cores to carry eight actors, the proxy and MinIO
ACTORS = (1, 2, 4, 8)
# A layer is just under one unit of a 128 MiB worker.
SIZES = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 4608, "vocab_size": 128}


def delay(request: Request) -> None:
    wanted = re.search(r"(\d+)-(\d+)", {k.lower(): v for k, v in request.headers.items()}.get("range", ""))
    time.sleep(LATENCY + (request.size + (int(wanted[2]) - int(wanted[1]) if wanted else 0)) / RATE)


def run(bench: Bench) -> None:
    (bench.scratch / "minio").mkdir()
    with s3_server(bench.scratch / "minio") as server, FaultProxy(server) as proxy, ray_cluster() as cluster:
        grow(cluster, cpus=max(ACTORS))
        bucket, proxy.rule = server.new_bucket(), delay
        for actors in ACTORS:
            config = PRESETS["llama-3.1-405b"] | SIZES | {"num_hidden_layers": 2 * actors}
            bucket.upload(synthetic.save(bench.scratch / str(actors), config, sparse=False), str(actors))

        def job(actors: int) -> Run:
            bucket.empty("out")
            flags = ["--executor", "ray", "--workers", actors, "--memory-per-worker", "128MiB"]
            command = convert(f"{bucket.url}/{actors}", f"{bucket.url}/out", "megatron", *flags)
            return timed(command, AWS_ENDPOINT_URL=f"http://127.0.0.1:{proxy.server_port}")

        bench.interleave({str(actors): functools.partial(job, actors) for actors in ACTORS})
    for actors in ACTORS[1:]:
        speed_up = bench.ratio(str(actors), "1", lambda run: run["printed"]["write_bytes"] / moving_seconds(run))
        bench.figure(f"{actors} actors, share of linear", speed_up / actors, at_least=0.85)
