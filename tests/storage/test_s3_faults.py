"""The S3 store, through a proxy that injects each fault."""

import os
import random

import pytest

from reshard.errors import StorageError
from reshard.storage import open_store
from tests.support.proxy import PASSING, first

pytestmark = pytest.mark.slow
DATA = random.Random(0).randbytes(2 << 20)


@pytest.fixture
def store(bucket, proxy):
    opened = open_store(f"{bucket.url}/out", proxy.options | {"backoff": "0.001"})
    opened.side = "target"
    return opened


@pytest.mark.parametrize("fault", PASSING)
def test_every_request_outlives_a_passing_fault(fault, bucket, proxy):
    patience = {"backoff": "0.001", "stall_timeout": "0.4" if fault == "hang" else "60"}
    store = open_store(f"{bucket.url}/out", proxy.options | patience)

    def faulty(call, *arguments):
        proxy.rule = first(1, fault)
        return call(*arguments)

    assert faulty(store.create, "claim", b"mine")
    upload = faulty(store.begin, "file", len(DATA))
    faulty(store.finish, "file", upload, [faulty(store.write_part, "file", upload, 1, 0, memoryview(DATA))])
    version = faulty(store.files)["file"].version
    assert faulty(store.read, "file", 5, 1 << 20, version) == DATA[5 : 5 + (1 << 20)]
    assert bucket.contents("out") == {"claim": b"mine", "file": DATA}
    assert proxy.injected[fault] == (2 if fault == "flipped" else 6)


def test_a_lost_reply_does_not_win_someone_elses_claim(store, proxy):
    store.put("claim", b"theirs")
    proxy.rule = first(1, "lost_reply")
    assert not store.create("claim", b"mine")


@pytest.mark.parametrize(("fault", "remedy"), [("denied", "keys"), ("full", "Free some space")])
def test_a_lasting_fault_fails_at_once(fault, remedy, store, proxy):
    proxy.rule = lambda request: fault
    with pytest.raises(StorageError, match=f"Cannot write the target {store.url}/file: .*{remedy}"):
        store.put("file", DATA)
    assert len(proxy.requests) == 1


def test_attempts_end_and_their_pauses_grow_with_jitter(bucket, proxy, monkeypatch):
    pauses = []
    monkeypatch.setattr("reshard.storage.retry.Patience._pause", lambda self, seconds: pauses.append(seconds))
    proxy.rule = lambda request: "slow_down"
    with pytest.raises(StorageError, match=r"SlowDown.*tried 5 times"):
        open_store(bucket.url, proxy.options | {"attempts": "5", "backoff": "1"}).get("file")
    shares = [pause / 2**count for count, pause in enumerate(pauses)]
    assert len(proxy.requests) == 5
    assert len(set(shares)) == 4
    assert all(0.25 <= share <= 1 for share in shares)


def test_expired_credentials_are_read_afresh(bucket, proxy, tmp_path, monkeypatch):
    keys = tmp_path / "credentials"
    keys.write_text("[default]\naws_access_key_id = stale\naws_secret_access_key = stale\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")

    def rotate(request):
        if "stale" not in request.headers["Authorization"]:
            return None
        keys.write_text(keys.read_text().replace("stale", "minioadmin"))
        return "expired"

    proxy.rule = rotate
    open_store(bucket.url, {"endpoint_url": proxy.options["endpoint_url"], "backoff": 0.001}).put("file", b"x")
    assert (proxy.injected["expired"], bucket.read("file")) == (1, b"x")


def test_a_missing_bucket_is_named_and_not_created(minio, proxy):
    with pytest.raises(StorageError, match=r"s3://absent/out/file: NoSuchBucket"):
        open_store("s3://absent/out", proxy.options).put("file", b"x")
    assert len(proxy.requests) == 1
    assert "absent" not in [bucket["Name"] for bucket in minio.client.list_buckets()["Buckets"]]


def test_bodies_are_unsigned_and_carry_a_crc(store, proxy):
    store.put("file", DATA)
    headers = {name.lower(): value for name, value in proxy.requests[0].headers.items()}
    assert headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"
    assert "x-amz-checksum-crc32" in headers


def test_the_drivers_variables_reach_a_worker_that_lacks_them(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.options["endpoint_url"])
    store = open_store(bucket.url)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "not a URL")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", os.urandom(8).hex())
    store.put("file", b"x")
    assert bucket.read("file") == b"x"


def test_a_long_listing_is_paged(store, bucket, proxy):
    for name in "abcde":
        store.put(name, b"")
    paged = open_store(store.url, proxy.options | {"s3_additional_kwargs.MaxKeys": "2"})
    assert list(paged.files()) == list("abcde")
    assert sum("continuation-token" in request.query for request in proxy.requests) == 2
