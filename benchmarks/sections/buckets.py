"""Granite from one MinIO bucket to another, beside s5cmd passing the same bytes through the client."""

import shlex
import shutil

from benchmarks.harness import GRANITE_LAYOUT, ROOT, Bench, Run, convert, granite, timed
from tests.support.minio import S3Server, s3_server

S5CMD = ROOT / ".tools/s5cmd/bin/s5cmd"


def run(bench: Bench) -> None:
    for link in ("plain", "TLS"):
        with s3_server(bench.scratch / link, tls=link == "TLS") as server:
            measure(bench, server, link)
        shutil.rmtree(bench.scratch / link)


def measure(bench: Bench, server: S3Server, link: str) -> None:
    first = server.new_bucket()
    second = server.new_bucket()
    source = first.upload(granite(), "hf")
    s5cmd = shlex.join([str(S5CMD), "--no-verify-ssl", "--endpoint-url", server.endpoint])
    shards = [name for name in first.names("hf") if name.endswith(".safetensors")]
    pipes = " && ".join(f"{s5cmd} cat {source}/{name} | {s5cmd} pipe {second.url}/{name}" for name in shards)
    converting = convert(source, f"{second.url}/out", "megatron", *GRANITE_LAYOUT)
    settings = {"AWS_ENDPOINT_URL": server.endpoint} | ({"AWS_CA_BUNDLE": server.ca} if server.ca else {})

    def job(command: list[object]) -> Run:
        second.empty()
        return timed(command, **settings)

    commands = {f"s5cmd, {link}": ["bash", "-o", "pipefail", "-c", pipes], f"reshard, {link}": converting}
    bench.time_commands(commands, job)
    size = bench.runs[f"reshard, {link}"][0]["printed"]["write_bytes"] / 1e9
    for name in commands:
        bench.figure(f"Bucket to bucket, {name}, CPU-seconds a GB", bench.median(name, "cpu") / size)
    bench.figure(f"Bucket to bucket, {link}, times s5cmd", bench.ratio(f"reshard, {link}", f"s5cmd, {link}"), at_most=1)
