"""The real clients, through proxies that inject faults."""

import asyncio
import random
import uuid
from types import SimpleNamespace

import pytest

from reshard.errors import InputError, StorageError
from reshard.storage import open_store
from reshard.storage.base import UploadGoneError
from tests.support.proxy import first

pytestmark = pytest.mark.slow
DATA = random.Random(0).randbytes(4000)
THEIR_TRIES = {"gcs": 6, "azure": 4}


@pytest.fixture(autouse=True)
def no_pauses_in_the_clients(monkeypatch):
    monkeypatch.setattr("gcsfs.retry.asyncio", SimpleNamespace(sleep=lambda seconds: asyncio.sleep(0)))
    monkeypatch.setattr("azure.storage.blob._shared.policies_async.ExponentialRetry.get_backoff_time", lambda *_: 0)


def opened(server, **options):
    server.reset()
    return open_store(f"{server.url}/{uuid.uuid4().hex}", server.options | {"backoff": 0.001} | options)


def write_parts(store, count):
    upload = store.begin("file", count)
    return upload, [store.write_part("file", upload, at + 1, at, memoryview(DATA)[at : at + 1]) for at in range(count)]


def composes(request):
    return request.key.endswith("/compose")


@pytest.mark.parametrize("kind", ["gcs", "azure"])
@pytest.mark.parametrize("fault", [(429, "TooMany"), (503, "ServerBusy"), (500, "Internal"), (408, "Late"), "reset"])
def test_a_fault_that_outlasts_the_clients_own_tries_is_retried(kind, fault, request):
    server = request.getfixturevalue(f"{kind}_server")
    store = opened(server)
    server.rule = first(2 * THEIR_TRIES[kind], fault)
    store.put("file", DATA)
    server.rule = first(2 * THEIR_TRIES[kind], fault)
    version = store.files()["file"].version
    server.rule = first(2 * THEIR_TRIES[kind], fault)
    assert store.read("file", 1, 9, version) == DATA[1:10]
    assert server.injected[fault] == 6 * THEIR_TRIES[kind]


@pytest.mark.parametrize(
    ("kind", "fault"),
    [("gcs", (429, "TooMany")), ("azure", (503, "ServerBusy")), ("azure", (500, "OperationTimedOut"))],
)
def test_throttling_that_lasts_says_to_use_fewer_workers_and_a_denial_is_final(kind, fault, request, monkeypatch):
    monkeypatch.setattr("reshard.storage.retry.THROTTLES", 3)
    server = request.getfixturevalue(f"{kind}_server")
    store = opened(server, attempts=2)
    server.rule = lambda request: fault
    with pytest.raises(StorageError, match=r"tried 6 times, in which the store took no request.*Lower --workers"):
        store.put("file", DATA)
    server.rule = lambda request: "denied"
    with pytest.raises(StorageError, match="credentials"):
        store.put("file", DATA)
    assert server.injected["denied"] == 1


@pytest.mark.parametrize("kind", ["gcs", "azure"])
def test_damaged_bytes_are_never_stored_and_are_sent_again(kind, request):
    server = request.getfixturevalue(f"{kind}_server")
    store = opened(server, attempts=2)
    server.rule = lambda request: "flipped"
    with pytest.raises(StorageError, match="tried 2 times"):
        store.put("file", DATA)
    assert store.get("file") is None
    server.rule = first(1, "flipped")
    store.put("file", DATA)
    assert store.get("file") == DATA


def test_gcs_consumes_the_parts_as_it_joins_them(gcs_server):
    store = opened(gcs_server)
    upload, tags = write_parts(store, 65)
    store.finish("file", upload, tags)
    deleted = [request.key for request in gcs_server.requests if request.method == "DELETE"]
    assert [key.rpartition("/")[2] for key in deleted] == [f"{upload}-open"]
    assert (store.get("file"), store.open_uploads("file")) == (DATA[:65], [])


def test_gcs_finishes_a_join_that_was_interrupted_at_each_step(gcs_server):
    store = opened(gcs_server)
    upload, tags = write_parts(store, 33)
    for step in (f"{upload}-33+/compose", "/file/compose", f"{upload}-open"):
        gcs_server.rule = lambda request, step=step: "denied" if request.key.endswith(step) else None
        with pytest.raises(StorageError, match="Forbidden"):
            store.finish("file", upload, tags)
    gcs_server.reset()
    store.finish("file", upload, tags)
    assert (store.get("file"), store.open_uploads("file")) == (DATA[:33], [])


def test_gcs_outlives_the_lost_reply_of_each_compose(gcs_server):
    store, seen = opened(gcs_server), set()
    upload, tags = write_parts(store, 33)

    def lose_the_first(request):
        new = composes(request) and request.key not in seen
        seen.add(request.key)
        return "lost_reply" if new else None

    gcs_server.rule = lose_the_first
    store.finish("file", upload, tags)
    assert (store.get("file"), gcs_server.injected["lost_reply"]) == (DATA[:33], 3)


def test_gcs_does_not_take_an_older_file_of_that_size_for_the_join(gcs_server):
    store = opened(gcs_server)
    store.finish("file", *write_parts(store, 2))
    upload, tags = write_parts(store, 2)
    store.delete(f"file.reshard-parts/{upload}-2")
    with pytest.raises(UploadGoneError):
        store.finish("file", upload, tags)


def test_a_pinned_read_of_gcs_is_one_request(gcs_server):
    store = opened(gcs_server)
    store.put("file", DATA)
    version = store.files()["file"].version
    gcs_server.reset()
    assert store.read("file", 5, 5, version) == DATA[5:10]
    assert ["generation" in request.query for request in gcs_server.requests] == [True]


def test_a_server_that_ignores_generations_and_keeps_sources_still_gives_the_right_result(gcs_server):
    store = opened(gcs_server, **gcs_server.bare_options)
    store.finish("file", *write_parts(store, 33))
    version = store.files()["file"].version
    assert (store.read("file", 0, 33, version), store.open_uploads("file")) == (DATA[:33], [])
    store.put("file", bytes(33))
    with pytest.raises(InputError, match="changed while"):
        store.read("file", 0, 33, version)


@pytest.mark.parametrize("kind", ["gcs", "azure", "s3"])
def test_the_start_of_a_file_is_read_alone(kind, request):
    if kind == "s3":
        store = open_store(request.getfixturevalue("bucket").url, request.getfixturevalue("proxy").options)
    else:
        store = opened(request.getfixturevalue(f"{kind}_server"))
    for name, data in {"long": DATA, "short": b"12", "empty": b""}.items():
        store.put(name, data)
        assert store.first_bytes(name, 10) == data[:10]
    assert store.first_bytes("absent", 10) is None
    store.put("latest/config.json", b"{}")
    assert store.first_bytes("latest", 10) is None  # a folder with a tracker's name
