"""Granite from one MinIO bucket to another, beside s5cmd passing the same bytes through the client."""

import shlex
from pathlib import Path

from benchmarks.harness import GRANITE_LAYOUT, Bench, Run, convert, granite, timed
from tests.support.minio import s3_server

S5CMD = Path(__file__).parents[1] / ".tools/s5cmd/bin/s5cmd"


def run(bench: Bench) -> None:
    with s3_server(bench.scratch) as server:
        first, second = server.new_bucket(), server.new_bucket()
        source = first.upload(granite(), "hf")
        s5cmd = shlex.join([str(S5CMD), "--endpoint-url", server.endpoint])
        shards = [name for name in first.names("hf") if name.endswith(".safetensors")]
        pipes = " && ".join(f"{s5cmd} cat {source}/{name} | {s5cmd} pipe {second.url}/{name}" for name in shards)
        ours = convert(
            source, f"{second.url}/out", "megatron", *GRANITE_LAYOUT, *first.flags("src"), *second.flags("dst")
        )

        def job(command: list[object]) -> Run:
            second.empty()
            return timed(command)

        bench.interleave({"s5cmd": lambda: job(["bash", "-o", "pipefail", "-c", pipes]), "reshard": lambda: job(ours)})
    cost = bench.median("reshard", lambda run: run["cpu"] / run["printed"]["write_bytes"] * 1e9)
    bench.figure("Bucket to bucket, client CPU-seconds a GB", cost, at_most=2.5)
    bench.figure("Bucket to bucket, times s5cmd", bench.ratio("reshard", "s5cmd"), at_most=1)
