"""Stores that differ from S3, and settings that only the driver has."""

import pickle
import socket

import pytest

import reshard
from reshard.errors import InputError, StorageError
from reshard.run.access import check_writable
from reshard.storage import open_store
from tests.run.changes import SMALL
from tests.support import plain_model
from tests.support.proxy import first
from tests.support.s3_dialects import ListingLimited, VirtualHostsOnly, WithoutChecksums, WithoutCrc

pytestmark = pytest.mark.slow


def on_a_worker(store):
    return pickle.loads(pickle.dumps(store))


def test_a_store_that_checks_the_crc_is_sent_no_md5(bucket, proxy):
    store = open_store(bucket.url, proxy.options)
    assert check_writable(store).result() == []
    assert len(proxy.requests) == 6
    store.put("file", b"x")
    assert not any("Content-MD5" in request.headers for request in proxy.requests)


def test_a_store_that_ignores_the_crc_is_sent_an_md5_and_keeps_no_damage(minio, bucket):
    with WithoutCrc(minio) as ceph:
        store = open_store(bucket.url, ceph.options | {"backoff": 0.001})
        folder = store.child("out")
        assert (check_writable(store).result(), bucket.names()) == ([], [])
        worker = on_a_worker(folder)
        ceph.rule = first(1, "flipped")
        worker.put("whole", b"values")
        upload = worker.begin("parts", 6)
        ceph.rule = first(1, "flipped")
        worker.finish("parts", upload, [worker.write_part("parts", upload, 1, 0, memoryview(b"values"))])
    assert (ceph.injected["flipped"], bucket.contents("out")) == (2, {"whole": b"values", "parts": b"values"})


def test_a_store_that_checks_nothing_is_warned_of(minio, bucket):
    with WithoutChecksums(minio) as store:
        [warning] = check_writable(open_store(bucket.url, store.options)).result()
    assert ("checks neither a CRC32 nor an MD5" in warning, bucket.names()) == (True, [])


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors", "reshard.json"])
def test_a_store_that_checks_nothing_keeps_no_damaged_file(name, minio, bucket, tmp_path):
    source = plain_model.save(tmp_path / "in", **SMALL)
    reshard.convert(source, tmp_path / "out", "hf")
    with WithoutChecksums(minio) as store:
        store.rule = first(1, "flipped", lambda request: request.method == "PUT" and request.key == f"out/{name}")
        options = store.options | {"backoff": 0.001}
        reshard.convert(source, f"{bucket.url}/out", "hf", verify="none", dst_options=options)
    assert store.injected["flipped"] == 1
    assert sum(request.method == "PUT" and request.key == f"out/{name}" for request in store.requests) == 2
    if name != "reshard.json":
        assert bucket.read(f"out/{name}") == (tmp_path / "out" / name).read_bytes()


@pytest.mark.parametrize(("name", "said"), [("model.safetensors", "differs from"), ("tokenizer.json", "was damaged")])
def test_parts_in_a_store_that_checks_nothing_are_read_back_whatever_was_asked(name, said, minio, bucket, tmp_path):
    source = plain_model.save(tmp_path / "in")
    (source / "tokenizer.json").write_text("{" + " " * (9 << 20) + "}")
    options = {"to": "hf", "verify": "none", "memory_per_worker": "128MiB"}
    with WithoutChecksums(minio) as store:
        store.rule = first(1, "flipped", lambda request: "partNumber" in request.query and request.key.endswith(name))
        with pytest.raises(reshard.ReshardError, match=said):
            reshard.convert(source, f"{bucket.url}/out", dst_options=store.options, **options)
        assert "config.json" not in bucket.names("out")
        reshard.convert(source, f"{bucket.url}/out", dst_options=store.options, **options)
    assert reshard.verify(source, f"{bucket.url}/out", dst_options=minio.options).ok


def test_a_job_runs_where_a_missing_key_is_forbidden(minio, bucket, tmp_path):
    with ListingLimited(minio) as ceph:
        source = plain_model.save(tmp_path / "in")
        reshard.convert(source, f"{bucket.url}/out", "hf", executor="local", dst_options=ceph.options)
        store = open_store(f"{bucket.url}/out", ceph.options)
        assert (store.get("config"), store.version("config")) == (None, None)  # it is the start of another name
        with pytest.raises(InputError, match="changed while"):
            store.read("config", 0, 1, "etag")
    assert "config.json" in bucket.names("out")


@pytest.mark.parametrize("may_list", [False, True])
def test_a_key_that_is_really_forbidden_is_not_taken_for_missing(may_list, bucket, proxy):
    store = open_store(bucket.url, proxy.options)
    store.put("file", b"x")
    proxy.rule = lambda request: None if may_list and not request.key else "denied"
    with pytest.raises(StorageError, match=r"Cannot read .*file: AccessDenied"):
        store.get("file")


@pytest.fixture
def by_name(minio, monkeypatch):
    """A store that wants the bucket in the host's name, and its options. Every name is of this machine."""
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *more: resolve("127.0.0.1", *more))
    with VirtualHostsOnly(minio) as server:
        yield server, server.options | {"endpoint_url": f"http://localhost:{server.server_port}", "backoff": 0.001}


@pytest.mark.parametrize("refusal", [(400, "PathStyleRequestNotAllowed"), (403, "SecondLevelDomainForbidden")])
def test_the_bucket_moves_to_the_hosts_name_where_the_store_demands_it(refusal, by_name, bucket):
    server, options = by_name
    server.refusal = refusal
    store = open_store(bucket.url, options)
    assert store.files() == {}
    on_a_worker(store).put("file", b"x")
    assert (len(server.requests), bucket.read("file")) == (3, b"x")
    with pytest.raises(StorageError, match=f"{refusal[1]}.*addressing_style=virtual"):
        open_store(bucket.url, options | {"config_kwargs.s3.addressing_style": "path"}).files()


@pytest.mark.parametrize(
    "config",
    [
        "[default]\nendpoint_url = {}\ns3 =\n  addressing_style = virtual\n",
        "[default]\nservices = own\ns3 =\n  addressing_style = virtual\n[services own]\ns3 =\n  endpoint_url = {}\n",
    ],
)
def test_the_drivers_config_file_reaches_a_worker_that_lacks_it(config, by_name, bucket, tmp_path, monkeypatch):
    server, explicit = by_name
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    (tmp_path / "config").write_text(config.format(explicit["endpoint_url"]))
    worker = on_a_worker(open_store(bucket.url))
    (tmp_path / "config").unlink()
    assert worker._client.endpoint == explicit["endpoint_url"]  # before any request could go elsewhere
    worker.put("file", b"x")
    assert (len(server.requests), bucket.read("file")) == (1, b"x")


def test_r2_is_recognised_in_a_profile_and_an_option_outranks_that(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    (tmp_path / "config").write_text("[profile r2]\nendpoint_url = https://account.r2.cloudflarestorage.com\n")
    assert open_store("s3://b", {"profile": "r2"}).equal_parts  # opening a store sends nothing
    assert not open_store("s3://b", {"profile": "r2", "endpoint_url": "http://127.0.0.1"}).equal_parts
    assert not open_store("s3://b").equal_parts
