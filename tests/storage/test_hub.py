import base64
import os
import pickle
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from reshard.errors import InputError, StorageError
from reshard.storage import open_store, open_writer
from tests.support.hub import mock_hub
from tests.support.servers import PrivateCa, free_port

FILES = {"config.json": b"{}", "model.safetensors": bytes(range(200)), "sub/extra.txt": b"extra"}


@pytest.fixture
def hub():
    with mock_hub() as running:
        running.first = running.commit(FILES)
        yield running


@pytest.fixture
def clock(hub, monkeypatch):
    """The time for the Hub and its client. A pause moves it on."""
    clock = SimpleNamespace(now=1_800_000_000.0)
    hub.clock = clock.time = lambda: clock.now
    monkeypatch.setattr("reshard.storage.hub_links.time", clock)
    monkeypatch.setattr("reshard.storage.retry.RetryPolicy._pause", lambda _, t: setattr(clock, "now", clock.now + t))
    return clock


def read_all_over(store):
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(lambda at: store.read("model.safetensors", at, 2), range(0, 200, 2))
        assert b"".join(found) == FILES["model.safetensors"]


def opened(hub, url="hf://org/model", **options):
    return pickle.loads(pickle.dumps(open_store(url, {"endpoint": hub.endpoint, "backoff": 0.001, **options})))


def test_a_push_in_mid_job_changes_nothing(hub):
    store = opened(hub)
    hub.commit({"model.safetensors": bytes(200)})
    assert store.url == f"hf://org/model@{hub.first}"
    assert {path: store.get(path) for path in store.files()} == FILES
    assert store.read("model.safetensors", 10, 3) == bytes([10, 11, 12])
    assert store.get("absent") is None
    assert opened(hub).get("model.safetensors") == bytes(200)


def test_revisions_and_folders(hub):
    hub.commit({"config.json": b"proposed"}, branch="refs/pr/1")
    assert opened(hub, "hf://org/model@refs/pr/1").get("config.json") == b"proposed"
    folder = opened(hub, f"hf://org/model@{hub.first}/sub")
    assert (list(folder.files()), folder.child("..").get("config.json")) == (["extra.txt"], b"{}")
    with pytest.raises(InputError, match=r"HTTP 404\. Check the name and the revision"):
        opened(hub, "hf://org/model@nonesuch")


def test_the_token_goes_to_the_hub_and_not_its_cdn(hub):
    hub.token = "hf_hunter22"
    with pytest.raises(InputError, match="HF_TOKEN"):
        opened(hub, token="hf_wrong")
    store = opened(hub, token=hub.token)
    assert {path: store.get(path) for path in FILES} == FILES
    assert store.read("model.safetensors", 1, 1) == b"\1"
    assert [headers.get("Authorization") for path, headers in hub.requests if path.startswith("/cdn")] == [None, None]


def test_the_mock_binds_a_link_to_the_range_that_was_resolved(hub):
    url = f"{hub.endpoint}/org/model/resolve/main/model.safetensors"
    with urllib.request.urlopen(urllib.request.Request(url, headers={"Range": "bytes=0-1"})) as reply:
        assert reply.read() == b"\0\1"
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(urllib.request.Request(reply.url, headers={"Range": "bytes=2-3"}))
    assert hub.forbidden == 1


def test_many_threads_resolve_a_file_once_and_keep_their_connections(hub):
    store = opened(hub)
    read_all_over(store)
    assert [store.read("sub/extra.txt", at, 1) for at in range(2)] == [b"e", b"x"]
    assert (hub.resolves, hub.forbidden) == ({"model.safetensors": 1, "sub/extra.txt": 1}, 0)
    assert hub.connections <= 1 + 8


def test_another_process_inherits_the_links(hub):
    store = opened(hub)
    store.read("model.safetensors", 0, 1)
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).read('model.safetensors', 7, 1)[0])"
    assert subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(store)).strip() == b"7"
    assert (hub.resolves, hub.forbidden) == ({"model.safetensors": 1}, 0)


@pytest.mark.parametrize("ahead", [0, 7200, -7200])
def test_a_link_is_renewed_once_and_before_it_expires_whatever_our_clock_says(ahead, hub, clock):
    clock.time = lambda: clock.now + ahead
    store = opened(hub)
    read_all_over(store)
    old = pickle.dumps(store)
    clock.now += hub.life + 1
    read_all_over(store)
    read_all_over(pickle.loads(old))
    assert (hub.resolves, hub.forbidden) == ({"model.safetensors": 2}, 0)


def test_a_link_that_is_revoked_or_whose_host_is_gone_is_replaced(hub):
    store, cdn = opened(hub, attempts=2), hub.cdn
    hub.cdn = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(StorageError, match="Connection refused") as failure:
        store.read("model.safetensors", 0, 1)
    assert "Signature" not in str(failure.value)
    hub.cdn = cdn
    read_all_over(store)
    hub.resolves.clear()
    hub.signature = "new"
    read_all_over(store)
    assert hub.resolves == {"model.safetensors": 1}


def test_a_rate_limit_is_waited_out_without_spending_attempts(hub, clock, caplog):
    hub.limit, start = 1, clock.now
    store = opened(hub, attempts=1)
    assert {path: store.get(path) for path in FILES} == FILES
    assert hub.limited == 2
    assert 600 <= clock.now - start < 620
    [warning] = caplog.messages
    assert warning.startswith(f"Waiting 301 s to read the checkpoint {store.url}/model.safetensors: HTTP 429")
    assert "HF_TOKEN" in warning


def test_a_rate_limit_that_never_lifts_names_the_token(hub, clock):
    hub.limit = 0
    with pytest.raises(StorageError, match=r"rate limit \(it lasts more than an hour\)\. Set HF_TOKEN"):
        opened(hub).get("config.json")


def test_a_folder_of_links_is_served_from_disk(hub, tmp_path):
    (tmp_path / "blob").write_bytes(data := os.urandom(1 << 20))
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/a b.safetensors").symlink_to("../blob")
    hub.commit_folder(tmp_path / "snapshot")
    assert opened(hub).read("a b.safetensors", 5, len(data) - 6) == data[5:-1]


def test_a_private_ca_is_named_by_ssl_cert_file(tmp_path, monkeypatch):
    ca = PrivateCa(tmp_path)
    with mock_hub(ca=ca) as hub:
        with pytest.raises(StorageError, match=r"certificate is not trusted \(unable to get local.*SSL_CERT_FILE"):
            opened(hub)
        assert hub.connections == 1
    monkeypatch.setenv("SSL_CERT_FILE", ca.bundle)
    with mock_hub(ca=ca) as hub:
        hub.commit(FILES)
        read_all_over(opened(hub))


def test_the_proxy_variables_are_honoured(hub, monkeypatch):
    """The mock answers a request for a whole URL too, so it serves as the proxy to a port where nothing listens."""
    monkeypatch.setenv("http_proxy", hub.endpoint.replace("://", "://me:p%40ss@"))
    endpoint = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(StorageError, match="Connection refused"):
        opened(hub, endpoint=endpoint, attempts=1)
    monkeypatch.setenv("no_proxy", "")
    assert opened(hub, endpoint=endpoint).get("config.json") == b"{}"
    logins = {headers["Proxy-Authorization"] for _, headers in hub.requests}
    assert logins == {f"Basic {base64.b64encode(b'me:p@ss').decode()}"}


def test_passing_faults_are_retried_and_an_ignored_range_is_not_believed(hub):
    store = opened(hub)
    hub.faults = [503, 429, "short"]
    assert (store.read("model.safetensors", 1, 2), hub.faults, hub.resolves.total()) == (b"\1\2", [], 1)
    hub.faults = [200]
    with pytest.raises(StorageError, match="ignores byte ranges"):
        store.read("model.safetensors", 1, 2)


def test_the_hub_is_read_only(hub):
    with pytest.raises(InputError, match="read only"):
        open_writer("hf://org/model", {"endpoint": hub.endpoint})


def test_a_netrc_neither_replaces_the_token_nor_reaches_the_cdn(hub, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    hub.token = "hf_hunter22"
    assert opened(hub, token=hub.token).read("model.safetensors", 1, 1) == b"\1"
    assert [headers.get("Authorization") for path, headers in hub.requests if path.startswith("/cdn")] == [None]


def test_redirects_that_never_end_are_named(hub):
    store = opened(hub)
    hub.answer = lambda *request: (307, {"Location": "/again"}, b"")
    for ask in (lambda: opened(hub), lambda: store.get("config.json")):
        with pytest.raises(StorageError, match="redirects without end"):
            ask()


def test_an_endpoint_that_is_no_url_is_refused(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with pytest.raises(InputError, match="Check HF_ENDPOINT"):
        opened(hub, endpoint="http://127.0.0.1:port")


def test_a_token_that_expires_in_mid_job_is_asked_for_again(hub, monkeypatch):
    hub.token = "the-first-token"
    monkeypatch.setattr("huggingface_hub.get_token", lambda: hub.token)
    renewing, fixed = opened(hub), opened(hub, token=hub.token)
    hub.token = "the-second-token"
    with pytest.raises(InputError, match=r"HTTP 401.*expired"):  # the option's is not replaced by another
        fixed.read("model.safetensors", 0, 2)
    read_all_over(renewing)
    assert renewing.get("config.json") == b"{}"


def test_a_token_that_nothing_renews_is_refused_at_once(hub, monkeypatch):
    hub.token = "the-first-token"
    monkeypatch.setattr("huggingface_hub.get_token", lambda: "the-first-token")
    store = opened(hub)
    hub.token, hub.requests = "the-second-token", []
    with pytest.raises(InputError, match="HTTP 401"):
        store.get("config.json")
    assert len(hub.requests) == 1


@pytest.mark.parametrize("kind", ["buckets", "datasets", "spaces"])
def test_what_is_no_model_is_refused_by_name(kind, hub):
    with pytest.raises(InputError, match="reads only its models"):
        opened(hub, f"hf://{kind}/org/name")
    assert hub.requests == []


@pytest.mark.parametrize("token", [False, "false"])
def test_no_token_is_sent_when_the_option_is_false(token, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_hunter22")
    assert opened(hub, token=token).get("config.json") == b"{}"
    assert {headers.get("Authorization") for _, headers in hub.requests} == {None}


@pytest.mark.parametrize("has_range", [True, False])
def test_a_reply_that_is_another_file_is_not_taken_for_its_start(has_range, hub):
    store = opened(hub)
    hub.commits[hub.first] = FILES | {"sub/extra.txt": b"<html>Sign in to use this network</html>"}
    if not has_range:
        hub.faults = [200]
    with pytest.raises(StorageError, match="sends a file of 40 bytes, where the Hub lists 5"):
        store.get("sub/extra.txt")


def test_a_whole_file_is_taken_for_a_range_from_its_start(hub):
    hub.faults = [200]
    assert opened(hub).read("model.safetensors", 0, 3) == bytes([0, 1, 2])
