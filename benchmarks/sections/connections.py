"""How many connections one worker keeps busy, on a store with latency and a limit on each connection."""

from benchmarks import synthetic
from benchmarks.harness import Bench, Run, convert, timed
from tests.support.minio import s3_server
from tests.support.presets import PRESETS
from tests.support.proxy import FaultProxy
from tests.support.slow_store import throttle

RATE = 16e6  # bytes a second: low enough for two cores to carry the worker, the proxy and MinIO
SIZES = {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 8192, "vocab_size": 128}
# A CPU of cluster.yaml's movers has 156 MB/s of network each way. With the read-back it takes that in, and sends half.
FILLS_THE_NETWORK = 2.6  # connections of 90 MB/s


def run(bench: Bench) -> None:
    config = PRESETS["llama-3.1-405b"] | SIZES | {"num_hidden_layers": 16}
    source = synthetic.save(bench.scratch / "source", config, sparse=False)
    with s3_server(bench.scratch / "minio") as server, FaultProxy(server) as proxy:
        bucket = server.new_bucket()
        throttle(proxy, RATE)
        flags = ["--executor", "local", "--workers", 1, "--max-shard-size", "200MB"]
        command = convert(bucket.upload(source, "source"), f"{bucket.url}/out", "hf", *flags, verify="bytes")

        def job(command: list[object]) -> Run:
            bucket.empty("out")
            return timed(command, AWS_ENDPOINT_URL=f"http://127.0.0.1:{proxy.server_port}")

        bench.time_commands({"one worker": command}, job, rounds=1)
    bench.figure("Connections that a worker keeps busy", bench.median("one worker", busy), at_least=FILLS_THE_NETWORK)
    bench.figure("That worker's peak MiB", bench.median("one worker", "peak_mib"), at_most=512)


def busy(run: Run) -> float:
    """The bytes that it carried, over what one connection would have carried meanwhile."""
    printed = run["printed"]
    seconds = sum(stage["seconds"] for stage in printed["stages"])
    return (printed["read_bytes"] + 2 * printed["write_bytes"]) / (RATE * seconds)
