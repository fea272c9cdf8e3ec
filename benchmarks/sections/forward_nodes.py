"""The forward check's projection: against real runs on 1, 2 and 4 Ray nodes and a slow store, and for DeepSeek-V3."""

import json
from pathlib import Path

from reshard_actors.verifiers import ray_group

from benchmarks import synthetic
from benchmarks.harness import Bench, convert, timed
from reshard.api._sides import side_of
from reshard.api.options import parse
from reshard.api.plan import forward_costs
from reshard.forward.driver.check import check
from reshard.forward.driver.estimate import StoreLinks
from reshard.forward.group import Capacity
from reshard.machine import cores
from reshard.planner.plan import make_plan
from reshard.planner.projection import CONNECTION_RATE, NETWORK_SHARE, REQUEST_SECONDS
from tests.support.minio import s3_server
from tests.support.presets import PRESETS
from tests.support.proxy import FaultProxy
from tests.support.ray_cluster import GIB, grow, ray_cluster
from tests.support.slow_store import LATENCY, throttle

RATE = 0.5e6  # bytes a second: low enough for two cores to carry eight ranks, the proxy and MinIO
# 1.1 GB, which is worth four ranks.
SMALL = PRESETS["qwen3-235b"] | {
    "hidden_size": 512,
    "num_attention_heads": 4,
    "moe_intermediate_size": 512,
    "num_hidden_layers": 11,
    "num_experts": 64,
    "vocab_size": 1024,
}
DEEPSEEK_LAYOUT = {"pp": 16, "ep": 64, "first_stage_layers": 3, "last_stage_layers": 2}
# cluster.yaml's nodes, with the Gbit/s at which each reaches a bucket, and the target in seconds.
CLUSTERS = {
    "16 CPU nodes": (Capacity(0, 16 * 32, 16 * 64 * GIB, 16, 16 * 32), 50, 180),
    "16 GPUs": (Capacity(16, 2 * 192, 2 * 2048 * GIB, 2, 16), 100, 300),
}


def run(bench: Bench) -> None:
    _deepseek(bench)
    source = synthetic.save(bench.scratch / "source", SMALL, sparse=False, spread=0.02)
    timed(convert(source, bench.scratch / "target", "megatron"))
    with s3_server(bench.scratch / "minio") as server, FaultProxy(server) as proxy, ray_cluster() as cluster:
        bucket = server.new_bucket()
        urls = [bucket.upload(bench.scratch / name, name) for name in ("source", "target")]
        sides = [side_of(parse("inspect", url, {"src_options": proxy.options}).source.open()) for url in urls]
        throttle(proxy, RATE)
        for nodes in (1, 2, 4):
            for _ in range(nodes - nodes // 2):
                grow(cluster)
            cluster.wait_for_nodes()
            with ray_group(print) as group:
                # The nodes are all on this machine, and share its cores.
                capacity = group.capacity()._replace(cpus=cores())
                result = check(group, *sides, "fp32", None, print)
            if not result["ok"]:
                raise RuntimeError(result["first_mismatch"])
            projected = _projected(source, {}, capacity, StoreLinks(RATE, LATENCY, float("inf")))["seconds"]
            bench.figure(f"Forward check on {nodes} nodes, projected seconds", projected)
            bench.figure(f"Forward check on {nodes} nodes, real seconds", result["seconds"])
            bench.figure(f"Forward check on {nodes} nodes, error", abs(projected / result["seconds"] - 1), at_most=0.25)


def _deepseek(bench: Bench) -> None:
    config = bench.scratch / "config.json"
    config.write_text(json.dumps(PRESETS["deepseek-v3"]))
    for name, (capacity, gbit, most) in CLUSTERS.items():
        links = StoreLinks(CONNECTION_RATE, REQUEST_SECONDS, gbit * 1e9 / 8 * NETWORK_SHARE)
        costs = _projected(config, DEEPSEEK_LAYOUT, capacity, links)
        print(f"  {name}: {costs}")
        bench.figure(f"DeepSeek-V3's forward check on {name}, projected seconds", costs["seconds"], at_most=most)


def _projected(source: Path, layout: dict[str, int], capacity: Capacity, links: StoreLinks) -> dict:
    asked = parse("plan", source, {"to": "megatron", "verify": "forward", **layout})
    plan = make_plan(asked.source.open_for_plan(), asked.target_format(), asked.request, asked.budget)
    return forward_costs(asked, plan, capacity, links)
