"""The S3 store, through a proxy that injects each fault."""

import json
import os
import pickle
import random
import threading

import fsspec
import pytest
from botocore.retries import standard

from reshard.errors import InputError, StorageError
from reshard.storage import open_store
from reshard.storage.parallel import overlapped
from tests.support.proxy import BLANK_SECONDS, PASSING, FaultProxy, at_random, first

pytestmark = pytest.mark.slow
DATA = random.Random(0).randbytes(2 << 20)


@pytest.fixture
def store(bucket, proxy):
    opened = open_store(f"{bucket.url}/out", proxy.options | {"backoff": "0.001"})
    opened.side = "target"
    return opened


def test_a_name_may_hold_any_character(store, bucket):
    name = "a b/ü+%2F~?#&=.bin"
    store.put(name, DATA)
    assert (store.get("absent"), store.get(name), bucket.read(f"out/{name}")) == (None, DATA, DATA)
    assert store.read(name, 1, 4) == DATA[1:5]


def test_s3fs_options_fsspecs_config_and_a_session_are_taken(bucket, monkeypatch):
    from aiobotocore.session import AioSession

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": bucket.options["endpoint_url"]})
    (session := AioSession()).set_credentials("minioadmin", "minioadmin")
    idle = {"default_block_size": 5, "use_listings_cache": False, "config_kwargs": {"connector_args": {}}}
    for number, options in enumerate([{"session": session}, {"username": "minioadmin", "password": "minioadmin"}]):
        open_store(bucket.url, options | idle).put(str(number), b"x")
    assert bucket.names() == ["0", "1"]
    with pytest.raises(InputError, match="endpont_url"):
        open_store(bucket.url, {"endpont_url": "x"}).files()


@pytest.mark.parametrize("fault", PASSING)
def test_every_request_outlives_a_passing_fault(fault, bucket, proxy):
    retry = {"backoff": "0.001", "stall_timeout": "0.4" if fault == "hang" else "60"}
    store = open_store(f"{bucket.url}/out", proxy.options | retry)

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


def test_every_fault_that_botocore_or_a_store_calls_passing_is_retried(store, bucket, proxy):
    codes = standard.ThrottledRetryableChecker._THROTTLED_ERROR_CODES
    codes = {*codes, *standard.TransientRetryableChecker._TRANSIENT_ERROR_CODES, "ClientDisconnect"}
    for fault in [(409, "OperationAborted"), (520, None), (524, None), (599, None), *((400, code) for code in codes)]:
        proxy.rule = first(1, fault)
        store.put("file", repr(fault).encode())
        assert (proxy.injected[fault], bucket.read("out/file")) == (1, repr(fault).encode())


@pytest.mark.parametrize("fault", ["error_in_200", "empty_200"])
def test_a_200_that_is_no_receipt_is_not_believed(fault, store, bucket, proxy):
    def faulty(call, *arguments):
        proxy.rule = first(1, fault)
        return call(*arguments)

    faulty(store.put, "whole", DATA)
    assert faulty(store.create, "claim", b"mine")
    upload = faulty(store.begin, "file", len(DATA))
    faulty(store.finish, "file", upload, [faulty(store.write_part, "file", upload, 1, 0, memoryview(DATA))])
    assert (bucket.contents("out"), proxy.injected[fault]) == ({"whole": DATA, "claim": b"mine", "file": DATA}, 5)


def test_a_temporary_redirect_is_outlasted(store, proxy):
    proxy.rule = first(6, "redirect")
    store.put("file", DATA)
    assert (store.get("file"), proxy.injected["redirect"]) == (DATA, 6)


def test_32_threads_keep_their_connections_through_throttling(store, proxy, monkeypatch):
    monkeypatch.setattr("reshard.storage.s3_stragglers.REPEATS", 0)  # on a busy machine they would add connections
    store.put("file", DATA)
    together = threading.Barrier(32)

    def read(offset):
        together.wait()
        return store.read("file", offset, 100)

    proxy.rule = at_random(0, 0.1, ["slow_down"])
    assert overlapped(read, range(256), 32) == [DATA[offset : offset + 100] for offset in range(256)]
    assert proxy.injected["slow_down"] > 10
    assert len({request.connection for request in proxy.requests}) <= 32


def test_a_slow_join_is_not_a_stall(bucket, proxy):
    store = open_store(bucket.url, proxy.options | {"stall_timeout": BLANK_SECONDS * 0.6, "backoff": 0.001})
    upload = store.begin("file", 1)
    tags = [store.write_part("file", upload, 1, 0, memoryview(b"x"))]
    proxy.reset()
    proxy.rule = first(1, "blanks")
    store.finish("file", upload, tags)
    assert ([request.method for request in proxy.requests], bucket.read("file")) == (["POST"], b"x")


def test_a_join_that_falls_silent_is_a_stall(bucket, proxy):
    store = open_store(bucket.url, proxy.options | {"stall_timeout": 0.4, "attempts": 1})
    proxy.rule = first(1, "hang")
    with pytest.raises(StorageError, match=r"no answer for 0\.4 s"):
        store.finish("file", "upload", ["etag crc"])


@pytest.mark.parametrize("way", ["chunked", "unsized"])
def test_a_reply_without_a_length_is_read_to_its_end(way, store, proxy):
    store.put("file", DATA)
    proxy.rule = lambda request: way
    assert store.get("file") == DATA
    assert store.read("file", 3, len(DATA) - 4) == DATA[3:-1]
    with pytest.raises(InputError, match=f"cut short at byte {len(DATA)}"):
        store.read("file", 3, len(DATA))


def test_every_request_says_that_the_requester_pays(bucket, proxy):
    store = open_store(bucket.url, proxy.options | {"requester_pays": "true"})
    upload = store.begin("file", 1)
    assert store.open_uploads("file") == [upload]
    store.finish("file", upload, [store.write_part("file", upload, 1, 0, memoryview(b"x"))])
    assert store.read("file", 0, 1, store.files()["file"].version) == b"x"
    store.delete("file")
    assert [request.headers.get("x-amz-request-payer") for request in proxy.requests] == ["requester"] * 7


def test_a_directory_bucket_lists_uploads_by_folder_and_in_pages(store, proxy, monkeypatch):
    held = [("out/a/file", "1"), ("out/a/file.2", "2"), ("out/a/other", "3"), ("out/a/file", "4")]

    def listing(method, path, body, headers):
        query = proxy.requests[-1].query
        if query["prefix"] != ["out/a/"]:
            return 400, [], proxy.error(400, "InvalidRequest")[1].encode()
        at = int(query.get("key-marker", [0])[0])
        page = "<Upload><Key>{}</Key><UploadId>{}</UploadId></Upload>".format(*held[at])
        page += f"<IsTruncated>true</IsTruncated><NextKeyMarker>{at + 1}</NextKeyMarker>" if held[at + 1 :] else ""
        return 200, [], f"<ListMultipartUploadsResult>{page}</ListMultipartUploadsResult>".encode()

    monkeypatch.setattr(proxy, "forward", listing)
    assert (store.open_uploads("a/file"), store.open_uploads("a/other")) == (["1", "4"], ["3"])
    assert len(proxy.requests) == 1 + 2 * len(held)


def test_a_lost_reply_does_not_win_someone_elses_claim(store, proxy):
    store.put("claim", b"theirs")
    proxy.rule = first(1, "lost_reply")
    assert not store.create("claim", b"mine")


@pytest.mark.parametrize(
    ("fault", "remedy"), [("denied", "keys"), ("full", "Free some space"), ((501, "NotImplemented"), "Check the URL")]
)
def test_a_lasting_fault_fails_at_once(fault, remedy, store, proxy):
    proxy.rule = lambda request: fault
    with pytest.raises(StorageError, match=f"Cannot write the target {store.url}/file: .*{remedy}"):
        store.put("file", DATA)
    assert len(proxy.requests) == 1


def test_attempts_end_and_their_pauses_grow_with_jitter(bucket, proxy, monkeypatch):
    pauses = []
    monkeypatch.setattr("reshard.storage.retry.RetryPolicy._pause", lambda self, seconds: pauses.append(seconds))
    proxy.rule = lambda request: "internal"
    with pytest.raises(StorageError, match=r"InternalError.*tried 5 times"):
        open_store(bucket.url, proxy.options | {"attempts": "5", "backoff": "1"}).get("file")
    shares = [pause / 2**count for count, pause in enumerate(pauses)]
    assert len(proxy.requests) == 5
    assert len(set(shares)) == 4
    assert all(0.25 <= share <= 1 for share in shares)


@pytest.mark.parametrize("throttle", ["slow_down", (503, "ServiceUnavailable"), (503, None), (429, None)])
def test_a_throttle_spends_no_attempt_and_only_a_store_that_takes_nothing_ends_the_job(throttle, bucket, proxy):
    store = open_store(bucket.url, proxy.options | {"attempts": 1, "backoff": 0.001})
    store.files()
    proxy.rule = first(5, throttle)
    store.put("file", b"x")
    assert (proxy.injected[throttle], bucket.read("file")) == (5, b"x")
    proxy.rule = lambda request: throttle
    with pytest.raises(StorageError, match=r"tried 30 times, in which the store took no request.*Lower --workers"):
        store.put("file", b"x")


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


class Role(FaultProxy):
    """EC2's metadata service, which throttles the first few look-ups."""

    throttled = 0

    def forward(self, method, path, body, headers):
        if method == "PUT":
            return 200, [], b"session"
        if self.throttled:
            self.throttled -= 1
            return 429, [], b""
        keys = {
            "AccessKeyId": "minioadmin",
            "SecretAccessKey": "minioadmin",
            "Token": "",
            "Expiration": "2100-01-01T00:00Z",
        }
        return 200, [], b"role" if path.endswith("/") else json.dumps(keys).encode()


@pytest.fixture
def role(minio, monkeypatch):
    with Role(minio) as service:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", service.options["endpoint_url"])
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        yield service


@pytest.mark.parametrize(("on_a_mover", "throttled"), [(False, 2), (True, 7)])
def test_a_missed_look_up_of_the_role_is_made_again(on_a_mover, throttled, bucket, role):
    store = open_store(bucket.url, {"endpoint_url": bucket.options["endpoint_url"], "backoff": 0.001})
    role.throttled = throttled
    (pickle.loads(pickle.dumps(store)) if on_a_mover else store).put("file", b"x")
    assert (role.throttled, bucket.read("file")) == (0, b"x")


def test_a_driver_without_credentials_is_told_at_once_and_may_get_them_later(bucket, role):
    store = open_store(bucket.url, {"endpoint_url": bucket.options["endpoint_url"]})
    role.throttled = 3
    with pytest.raises(StorageError, match=r"Unable to locate credentials.*anon=true"):
        store.files()
    assert store.files() == {}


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


def test_a_refusal_that_is_cut_short_is_asked_for_again(store, proxy):
    store.put("claim", b"theirs")
    refused = {
        None: [lambda: store.get("absent"), lambda: store.version("absent")],
        False: [lambda: store.create("claim", b"ours")],
    }
    for expected, requests in refused.items():
        for request in requests:
            proxy.rule = first(1, "short_body")
            assert request() is expected
    assert proxy.injected["short_body"] == 3
