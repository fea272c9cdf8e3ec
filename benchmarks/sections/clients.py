"""What an S3 client costs: CPU-seconds for each GB read by range and written as a part, beside a bare socket loop.

obstore and awscrt are measured too, where they are installed.
"""

import functools
import http.client
import importlib.util
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from benchmarks.harness import Bench, Run
from reshard.storage import open_writer
from reshard.storage.parallel import overlapped
from tests.support.minio import Bucket, s3_server

SIZE = 32 << 20
REQUESTS = 32
LANES = 4
RANGE = f"bytes=0-{SIZE - 1}"
Transfer = Callable[[int, memoryview], object]  # takes the lane, and its buffer


class Client(NamedTuple):
    read: Transfer  # of the object "source"
    write: Transfer  # of a part of "target"


def bare(bucket: Bucket, upload: str) -> Client:
    """Requests that were signed beforehand, recv_into and sendall. It sends no checksum."""
    import botocore.session
    from botocore.config import Config

    keys = {"aws_access_key_id": bucket.options["key"], "aws_secret_access_key": bucket.options["secret"]}
    signer = botocore.session.Session().create_client(
        "s3", "us-east-1", endpoint_url=bucket.server.endpoint, config=Config(signature_version="s3v4"), **keys
    )

    def path(method: str, **fields: object) -> str:
        return "{0.path}?{0.query}".format(
            urlsplit(signer.generate_presigned_url(method, {"Bucket": bucket.name, **fields}))
        )

    source = path("get_object", Key="source")
    parts = [path("upload_part", Key="target", UploadId=upload, PartNumber=lane + 1) for lane in range(LANES)]
    kind = http.client.HTTPConnection
    if bucket.server.ca:
        kind = functools.partial(
            http.client.HTTPSConnection, context=ssl.create_default_context(cafile=bucket.server.ca)
        )
    links = [kind("127.0.0.1", bucket.server.port) for _ in range(LANES)]

    def read(lane: int, buffer: memoryview) -> None:
        links[lane].request("GET", source, headers={"Range": RANGE})
        assert links[lane].getresponse().readinto(buffer) == SIZE

    def write(lane: int, buffer: memoryview) -> None:
        links[lane].request("PUT", parts[lane], buffer)
        reply = links[lane].getresponse()
        assert (reply.read(), reply.status) == (b"", 200)

    return Client(read, write)


def ours(bucket: Bucket, upload: str) -> Client:
    store = open_writer(bucket.url, bucket.options)
    store.files()  # the first request loads the description of S3
    return Client(
        lambda lane, buffer: store.read_into("source", 0, buffer),
        lambda lane, buffer: store.write_part("target", upload, lane + 1, 0, buffer),
    )


def obstore(bucket: Bucket, upload: str) -> Client:
    """It cannot write one part of an upload, so it writes whole objects, with no checksum."""
    from obstore.store import S3Store

    options = {"allow_http": True, "allow_invalid_certificates": True}
    keys = {"access_key_id": bucket.options["key"], "secret_access_key": bucket.options["secret"]}
    store = S3Store(bucket.name, endpoint=bucket.server.endpoint, client_options=options, unsigned_payload=True, **keys)

    def read(lane: int, buffer: memoryview) -> None:
        done = 0
        for chunk in store.get("source", options={"range": (0, SIZE)}).stream(min_chunk_size=1 << 18):
            buffer[done : done + len(chunk)] = memoryview(chunk)
            done += len(chunk)

    return Client(read, lambda lane, buffer: store.put(f"whole-{lane}", buffer, use_multipart=False))


class _Unread:
    """What is left of a buffer, as the file that awscrt wants."""

    def __init__(self, buffer: memoryview) -> None:
        self._left = buffer

    def read(self, size: int) -> memoryview:
        chunk = self._left[:size]
        self._left = self._left[size:]
        return chunk


def awscrt(bucket: Bucket, upload: str) -> Client:
    """With its default part size and memory. It sends no checksum."""
    from awscrt import auth, io, s3
    from awscrt.http import HttpHeaders, HttpRequest

    keys = auth.AwsCredentialsProvider.new_static(bucket.options["key"], bucket.options["secret"])
    signing = s3.create_default_s3_signing_config(region="us-east-1", credential_provider=keys)
    link = {"tls_mode": s3.S3RequestTlsMode.DISABLED}
    if bucket.server.ca:
        trust = io.TlsContextOptions()
        trust.override_default_trust_store_from_path(None, bucket.server.ca)
        link = {"tls_connection_options": io.ClientTlsContext(trust).new_connection_options()}
    client = s3.S3Client(region="us-east-1", signing_config=signing, **link)
    host = ("Host", f"127.0.0.1:{bucket.server.port}")

    def read(lane: int, buffer: memoryview) -> None:
        def take(chunk: bytes, offset: int, **_: object) -> None:
            buffer[offset : offset + len(chunk)] = chunk

        request = HttpRequest("GET", f"/{bucket.name}/source", HttpHeaders([host, ("Range", RANGE)]))
        client.make_request(type=s3.S3RequestType.GET_OBJECT, request=request, on_body=take).finished_future.result()

    def write(lane: int, buffer: memoryview) -> None:
        path = f"/{bucket.name}/target?partNumber={lane + 1}&uploadId={upload}"
        request = HttpRequest("PUT", path, HttpHeaders([host, ("Content-Length", str(SIZE))]), _Unread(buffer))
        sent = client.make_request(type=s3.S3RequestType.DEFAULT, operation_name="UploadPart", request=request)
        sent.finished_future.result()

    return Client(read, write)


def cpu_a_gb(transfer: Transfer, buffers: list[memoryview]) -> float:
    def repeat(lane: int) -> None:
        for _ in range(REQUESTS // LANES):
            transfer(lane, buffers[lane])

    started = time.process_time()
    overlapped(repeat, range(LANES))
    return (time.process_time() - started) / (SIZE * REQUESTS / 1e9)


def measured(client: Client, buffers: list[memoryview]) -> Run:
    read = cpu_a_gb(client.read, buffers)
    write = cpu_a_gb(client.write, buffers)
    return {"cpu": read + write, "read": read, "write": write}


@contextmanager
def served(bench: Bench, tls: bool) -> Iterator[Bucket]:
    with s3_server(bench.scratch / f"minio-{tls}", tls=tls) as server:
        yield server.new_bucket()


def run(bench: Bench) -> None:
    data = np.random.default_rng(0).bytes(SIZE)
    buffers = [memoryview(bytearray(data)) for _ in range(LANES)]
    clients = {"a bare socket": bare, "reshard": ours}
    clients |= {make.__name__: make for make in (obstore, awscrt) if importlib.util.find_spec(make.__name__)}
    for link in ("plain", "TLS"):
        with served(bench, link == "TLS") as bucket:
            bucket.client.put_object(Bucket=bucket.name, Key="source", Body=data)
            upload = bucket.client.create_multipart_upload(Bucket=bucket.name, Key="target")["UploadId"]
            made = {f"{name}, {link}": make(bucket, upload) for name, make in clients.items()}
            bench.interleave({name: functools.partial(measured, client, buffers) for name, client in made.items()})
        for name in list(clients)[1:]:
            for way in ("read", "write"):
                bench.figure(
                    f"{name}'s client, {link}, CPU-seconds a GB to {way}", bench.median(f"{name}, {link}", way)
                )
            ratio = bench.ratio(f"{name}, {link}", f"a bare socket, {link}", "cpu")
            bench.figure(f"{name}'s client, {link}, times a bare socket", ratio)
