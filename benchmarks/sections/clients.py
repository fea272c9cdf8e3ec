"""What an S3 client costs: CPU-seconds for each GB read and written again, beside a bare socket loop.

obstore is measured too, where it is installed.
"""

import functools
import http.client
import importlib.util
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import numpy as np

from benchmarks.harness import Bench, Run
from reshard.storage import open_writer
from reshard.storage.parallel import overlapped
from tests.support.minio import Bucket, s3_server

SIZE = 32 << 20
OBJECTS = 32
AT_ONCE = 4
Copy = Callable[[int, memoryview], None]  # reads the source into the buffer, and writes that as object n


def bare(bucket: Bucket) -> Copy:
    """Requests that were signed beforehand, recv_into and sendall. It sends no checksum."""
    import botocore.session
    from botocore.config import Config

    keys = {"aws_access_key_id": bucket.options["key"], "aws_secret_access_key": bucket.options["secret"]}
    signer = botocore.session.Session().create_client(
        "s3", "us-east-1", endpoint_url=bucket.server.endpoint, config=Config(signature_version="s3v4"), **keys
    )

    def path(method: str, key: str) -> str:
        return "{0.path}?{0.query}".format(
            urlsplit(signer.generate_presigned_url(method, {"Bucket": bucket.name, "Key": key}))
        )

    source = path("get_object", "source")
    targets = [path("put_object", f"out/{n}") for n in range(OBJECTS)]
    kind = http.client.HTTPConnection
    if bucket.server.ca:
        kind = functools.partial(
            http.client.HTTPSConnection, context=ssl.create_default_context(cafile=bucket.server.ca)
        )
    links = [kind("127.0.0.1", bucket.server.port) for _ in range(AT_ONCE)]

    def copy(number: int, buffer: memoryview) -> None:
        link = links[number % AT_ONCE]
        link.request("GET", source)
        assert link.getresponse().readinto(buffer) == SIZE
        link.request("PUT", targets[number], buffer)
        reply = link.getresponse()
        assert (reply.read(), reply.status) == (b"", 200)

    return copy


def ours(bucket: Bucket) -> Copy:
    store = open_writer(bucket.url, bucket.options)

    store.files()  # the first request loads the description of S3

    def copy(number: int, buffer: memoryview) -> None:
        store.read_into("source", 0, buffer)
        store.put(f"out/{number}", buffer)

    return copy


def obstore(bucket: Bucket) -> Copy:
    from obstore.store import S3Store

    options = {"allow_http": True, "allow_invalid_certificates": True}
    keys = {"access_key_id": bucket.options["key"], "secret_access_key": bucket.options["secret"]}
    store = S3Store(bucket.name, endpoint=bucket.server.endpoint, client_options=options, unsigned_payload=True, **keys)

    def copy(number: int, buffer: memoryview) -> None:
        done = 0
        for chunk in store.get("source").stream(min_chunk_size=1 << 18):
            buffer[done : done + len(chunk)] = memoryview(chunk)
            done += len(chunk)
        store.put(f"out/{number}", buffer, use_multipart=False)

    return copy


def measured(copy: Copy, buffers: list[memoryview]) -> Run:
    def lane(first: int) -> None:
        for number in range(first, OBJECTS, AT_ONCE):
            copy(number, buffers[first])

    started = time.process_time()
    overlapped(lane, range(AT_ONCE))
    return {"cpu": (time.process_time() - started) / (SIZE * OBJECTS / 1e9)}


@contextmanager
def served(bench: Bench, tls: bool) -> Iterator[Bucket]:
    with s3_server(bench.scratch / f"minio-{tls}", tls=tls) as server:
        yield server.new_bucket()


def run(bench: Bench) -> None:
    data = np.random.default_rng(0).bytes(SIZE)
    buffers = [memoryview(bytearray(data)) for _ in range(AT_ONCE)]
    clients = {"a bare socket": bare, "reshard": ours}
    clients |= {"obstore": obstore} if importlib.util.find_spec("obstore") else {}
    for link in ("plain", "TLS"):
        with served(bench, link == "TLS") as bucket:
            bucket.client.put_object(Bucket=bucket.name, Key="source", Body=data)
            bench.interleave(
                {f"{n}, {link}": functools.partial(measured, make(bucket), buffers) for n, make in clients.items()}
            )
        for name in list(clients)[1:]:
            ratio = bench.ratio(f"{name}, {link}", f"a bare socket, {link}", "cpu")
            bench.figure(f"{name}'s client, {link}, times a bare socket", ratio)
