"""One slow or dead connection costs seconds, and a write that is made again is safe."""

import contextlib
import random
import socket
import sys
import threading
import time
import uuid

import pytest

from reshard.errors import StorageError
from reshard.storage import open_store, s3_sockets
from tests.support.proxy import first

pytestmark = pytest.mark.slow
DATA = random.Random(0).randbytes(2 << 20)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's sockets")


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr("reshard.storage.s3_stragglers.GRACE", 0.3)
    monkeypatch.setattr("reshard.storage.s3_stragglers.ASSUMED_PACE", 0.02)
    monkeypatch.setattr(s3_sockets, "_shunned", {})


@pytest.fixture
def store(bucket, proxy):
    """With one attempt, so that whatever passes was not retried after a stall."""
    return open_store(bucket.url, proxy.options | {"attempts": 1})


def soon(action, seconds=1.5):
    threading.Timer(seconds, action).start()


@pytest.mark.parametrize("fault", ["hang", "trickle"])
def test_a_slow_read_is_made_again_on_a_new_connection(fault, store, bucket, proxy):
    bucket.client.put_object(Bucket=bucket.name, Key="file", Body=DATA)
    reads = [lambda: store.read("file", 0, len(DATA)), lambda: store.get("file"), lambda: store.files()["file"].size]
    for read, expected in zip(reads, [DATA, DATA, len(DATA)], strict=True):
        known = {request.connection for request in proxy.requests}
        proxy.reset()
        proxy.rule = first(1, fault)
        assert read() == expected
        assert proxy.requests[1].connection not in {*known, proxy.requests[0].connection}


def test_a_repeat_does_not_take_another_kept_connection(store, proxy, monkeypatch):
    with monkeypatch.context() as patient:
        patient.setattr("reshard.storage.s3_stragglers.REPEATS", 0)
        both_came = threading.Event()
        proxy.rule = lambda request: both_came.set() if len(proxy.requests) == 2 else both_came
        threads = [threading.Thread(target=store.files) for _ in range(2)]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)
    kept = {request.connection for request in proxy.requests}
    proxy.reset()
    proxy.rule = lambda request: "hang" if request.connection in kept else None
    assert store.files() == {}
    assert (len(kept), proxy.injected["hang"]) == (2, 1)


def test_a_read_that_was_given_up_never_touches_the_buffer(store, bucket, proxy, monkeypatch):
    bucket.client.put_object(Bucket=bucket.name, Key="file", Body=DATA[:1000])
    monkeypatch.setattr(s3_sockets.Line, "hold", lambda line, held: None)  # as when the reply is on its way already
    late = threading.Event()
    proxy.rule = first(1, late)
    buffer = bytearray(1000)
    store.read_into("file", 0, memoryview(buffer))
    buffer[:] = bytes(1000)
    late.set()
    time.sleep(0.5)
    assert buffer == bytes(1000)


def test_a_store_that_is_slow_for_everyone_is_waited_for(store, proxy):
    def delayed(request):
        passed = threading.Event()
        soon(passed.set, 0.7)
        return passed

    proxy.rule = delayed
    for _ in range(2):
        store.files()
    proxy.requests.clear()
    store.files()
    assert len(proxy.requests) == 1


def test_a_trickle_on_every_connection_is_a_stall(bucket, proxy):
    bucket.client.put_object(Bucket=bucket.name, Key="file", Body=DATA)
    proxy.rule = lambda request: "trickle"
    with pytest.raises(StorageError, match=r"no answer for 0\.5 s"):
        open_store(bucket.url, proxy.options | {"attempts": 1, "stall_timeout": 0.5}).read("file", 0, 10_000)


def test_an_upload_that_is_stuck_half_way_is_cut_and_never_lands(store, bucket, proxy):
    stuck = threading.Event()
    proxy.before_body = first(1, stuck)
    store.put("file", DATA * 8)  # more than the sockets' buffers hold
    assert bucket.read("file") == DATA * 8
    store.delete("file")
    stuck.set()
    time.sleep(0.5)
    assert bucket.names() == []


def test_a_first_large_upload_that_is_not_answered_is_judged_by_its_own_speed(bucket, proxy, monkeypatch):
    monkeypatch.setattr("reshard.storage.s3_stragglers.ASSUMED_PACE", 0.5)  # 34 s of patience for these 16 MiB
    proxy.rule = first(1, "hang")
    open_store(bucket.url, proxy.options | {"attempts": 1, "stall_timeout": 30}).put("file", DATA * 8)
    assert bucket.read("file") == DATA * 8


def test_an_unanswered_part_is_overtaken_and_may_land_later(store, bucket, proxy):
    late = threading.Event()
    landed = threading.Event()
    upload = store.begin("file", len(DATA))
    proxy.rule = first(1, late)
    buffer = bytearray(DATA)
    tag = store.write_part("file", upload, 1, 0, memoryview(buffer))
    buffer[:] = bytes(len(DATA))
    proxy.after = lambda request: landed.set()
    late.set()
    assert landed.wait(30)
    store.finish("file", upload, [tag])
    assert bucket.read("file") == DATA


@pytest.mark.parametrize("write", ["put", "create"])
@pytest.mark.parametrize("left", [{}, {"file": b"newer"}])
def test_an_overtaken_write_does_not_undo_what_follows_it(write, left, store, bucket, proxy):
    late = threading.Event()
    proxy.rule = first(1, late)
    assert getattr(store.child("out"), write)("file", b"older") is not False
    assert bucket.read("out/file") == b"older"
    store.put("another", b"does not wait")
    soon(late.set, 0.5)
    store.put("out/file", left["file"]) if left else store.delete("out/file")
    assert late.is_set()
    assert bucket.contents("out") == left


def test_where_each_write_has_its_own_etag_the_last_one_is_kept(store, proxy, monkeypatch):
    etags = []

    def with_kms(method, path, body, headers):
        etags.append(uuid.uuid4().hex)
        return 200, [("ETag", f'"{etags[-1]}"')], b""

    monkeypatch.setattr(proxy, "forward", with_kms)
    late = threading.Event()
    proxy.rule = first(1, late)
    proxy.after = lambda request: soon(late.set, 0.3)
    tag = store.write_part("file", "upload", 1, 0, memoryview(b"x"))
    assert late.is_set()
    assert tag.split()[0] == etags[-1]


def test_a_slow_delete_is_waited_for(store, proxy):
    late = threading.Event()
    proxy.rule = first(1, late)
    soon(late.set)
    store.delete("file")
    assert (late.is_set(), len(proxy.requests)) == (True, 1)


@linux_only
def test_a_delete_on_a_dead_connection_is_made_again_long_before_it_stalls(bucket, proxy, monkeypatch):
    monkeypatch.setattr("reshard.storage.s3_connection.DEAD_TIMEOUT", 1)
    store = open_store(bucket.url, proxy.options | {"stall_timeout": 12, "backoff": 0.001})
    store.put("file", b"x")
    proxy.rule = first(1, "dead")
    started = time.monotonic()
    store.delete("file")
    assert time.monotonic() - started < 11
    assert (proxy.injected["dead"], bucket.names()) == (1, [])


def resolving(monkeypatch, addresses):
    """Give the name store.localhost these addresses, always in one order."""
    resolve = socket.getaddrinfo

    def cached(host, *more):
        names = addresses if host == "store.localhost" else [host]
        return [found for name in names for found in resolve(name, *more)]

    monkeypatch.setattr(socket, "getaddrinfo", cached)


def test_connections_are_spread_over_the_addresses_that_are_not_shunned(monkeypatch):
    resolving(monkeypatch, ["127.0.0.1", "127.0.0.2", "127.0.0.3", "::1"])
    s3_sockets.shun("127.0.0.2")
    orders = {tuple(s3_sockets._addresses("store.localhost", 80)) for _ in range(100)}
    assert {order[0] for order in orders} == {"127.0.0.1", "127.0.0.3"}
    assert {order[-1] for order in orders} == {"127.0.0.2"}


@linux_only
def test_an_address_that_does_not_answer_is_left_for_another(bucket, proxy, monkeypatch):
    monkeypatch.setattr("reshard.storage.s3_stragglers.REPEATS", 0)
    monkeypatch.setattr("reshard.storage.s3_connection.CONNECT_TIMEOUT", 0.3)
    silent = ("127.0.0.2", proxy.server_port)
    resolving(monkeypatch, ["127.0.0.1", "127.0.0.2"])
    s3_sockets.shun("127.0.0.1")  # so that the silent one is tried first
    options = proxy.options | {"endpoint_url": f"http://store.localhost:{proxy.server_port}", "attempts": 1}
    # Once its queue is full, a listener drops every further packet that asks to connect.
    with socket.create_server(silent, backlog=0), contextlib.closing(socket.create_connection(silent)):
        assert open_store(bucket.url, options).files() == {}
    assert "127.0.0.2" in s3_sockets._shunned
