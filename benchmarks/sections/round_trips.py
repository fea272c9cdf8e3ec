"""The requests that the smallest job between buckets makes one after another."""

from benchmarks.harness import Bench, convert, timed
from tests.support import plain_model
from tests.support.minio import s3_server
from tests.support.proxy import FaultProxy
from tests.support.round_trips import round_trips


def run(bench: Bench) -> None:
    model = plain_model.save(bench.scratch / "source", layers=2, ffn=3584)  # 13 MB
    with s3_server(bench.scratch / "minio") as server, FaultProxy(server) as proxy:
        bucket = server.new_bucket()
        command = convert(bucket.upload(model, "source"), f"{bucket.url}/out", "hf", verify="bytes")
        with round_trips(proxy) as trips:
            timed(command, AWS_ENDPOINT_URL=f"http://127.0.0.1:{proxy.server_port}")
    bench.figure("The smallest job between buckets, requests in sequence", len(trips), at_most=20)
    bench.figure("The smallest job between buckets, requests", len(proxy.requests))
