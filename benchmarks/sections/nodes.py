"""The projection against real runs: 1, 2 and 4 Ray nodes, on a store with latency and a limit on each connection."""

import functools

from benchmarks import synthetic
from benchmarks.harness import Bench, Run, convert, timed
from reshard.api.options import parse
from reshard.planner.plan import make_plan
from reshard.planner.projection import Cluster, Store, project
from tests.support.minio import s3_server
from tests.support.presets import PRESETS
from tests.support.proxy import FaultProxy
from tests.support.ray_cluster import grow, ray_cluster
from tests.support.slow_store import LATENCY, throttle

RATE = 8e6  # bytes a second: low enough for two cores to carry the actors, the proxy and MinIO
STORE = Store(download_rate=RATE, upload_rate=RATE, read_seconds=LATENCY, write_seconds=LATENCY)
MEMORY = "128MiB"
# A layer is just under one unit of such a worker.
SIZES = {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 4608, "vocab_size": 128}


def run(bench: Bench) -> None:
    config = PRESETS["llama-3.1-405b"] | SIZES | {"num_hidden_layers": 24}
    source = synthetic.save(bench.scratch / "source", config, sparse=False)
    asked = parse("convert", source, {"to": "megatron", "memory_per_worker": MEMORY})
    plan = make_plan(asked.source.open(), asked.target_format(), asked.request, asked.budget)
    with s3_server(bench.scratch / "minio") as server, FaultProxy(server) as proxy, ray_cluster() as cluster:
        bucket = server.new_bucket()
        throttle(proxy, RATE)
        flags = ["--executor", "ray", "--memory-per-worker", MEMORY]
        command = convert(bucket.upload(source, "source"), f"{bucket.url}/out", "megatron", *flags, verify="bytes")

        def job(nodes: int) -> Run:
            bucket.empty("out")
            return timed(command, AWS_ENDPOINT_URL=f"http://127.0.0.1:{proxy.server_port}")

        for nodes in (1, 2, 4):
            for _ in range(nodes - nodes // 2):
                grow(cluster)
            bench.interleave({str(nodes): functools.partial(job, nodes)}, rounds=1)
            projected = project(plan, plan.costs(True), True, Cluster(nodes, 1, 100), STORE, STORE)
            bench.figure(f"{nodes} nodes, projected seconds", projected["seconds"])
            bench.figure(
                f"{nodes} nodes, real seconds", bench.median(str(nodes), lambda run: run["printed"]["seconds"])
            )
