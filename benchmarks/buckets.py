"""Granite from one MinIO bucket to another, beside the release, and s5cmd passing the same bytes through the client."""

import functools
import shlex
import shutil
from pathlib import Path

from benchmarks.harness import GRANITE_LAYOUT, Bench, Run, convert, granite, timed
from benchmarks.released import released
from tests.support.minio import S3Server, s3_server

S5CMD = Path(__file__).parents[1] / ".tools/s5cmd/bin/s5cmd"


def run(bench: Bench) -> None:
    for link in ("plain", "TLS"):
        with s3_server(bench.scratch / link, tls=link == "TLS") as server:
            measure(bench, server, link)
        shutil.rmtree(bench.scratch / link)


def measure(bench: Bench, server: S3Server, link: str) -> None:
    first, second = server.new_bucket(), server.new_bucket()
    source = first.upload(granite(), "hf")
    s5cmd = shlex.join([str(S5CMD), "--no-verify-ssl", "--endpoint-url", server.endpoint])
    shards = [name for name in first.names("hf") if name.endswith(".safetensors")]
    pipes = " && ".join(f"{s5cmd} cat {source}/{name} | {s5cmd} pipe {second.url}/{name}" for name in shards)
    ours = convert(source, f"{second.url}/out", "megatron", *GRANITE_LAYOUT)
    settings = {"AWS_ENDPOINT_URL": server.endpoint} | ({"AWS_CA_BUNDLE": server.ca} if server.ca else {})

    def job(command: list[object]) -> Run:
        second.empty()
        return timed(command, **settings)

    commands = {"s5cmd": ["bash", "-o", "pipefail", "-c", pipes], "released": released(ours), "reshard": ours}
    bench.interleave({f"{name}, {link}": functools.partial(job, command) for name, command in commands.items()})
    size = bench.runs[f"reshard, {link}"][0]["printed"]["write_bytes"] / 1e9
    for name in commands:
        bench.figure(
            f"Bucket to bucket, {link}, {name}'s CPU-seconds a GB", bench.median(f"{name}, {link}", "cpu") / size
        )
    bench.figure(f"Bucket to bucket, {link}, times s5cmd", bench.ratio(f"reshard, {link}", f"s5cmd, {link}"), at_most=1)
