import pickle

import pytest

from reshard.errors import InputError, StorageError
from reshard.storage import open_store
from tests.support.hub import mock_hub

FILES = {"config.json": b"{}", "model.safetensors": bytes(range(200)), "sub/extra.txt": b"extra"}


@pytest.fixture
def hub():
    with mock_hub() as running:
        running.first = running.commit(FILES)
        yield running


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
    assert store.get("config.json") == store.get("config.json") == b"{}"
    assert [headers.get("Authorization") for path, headers in hub.requests if path.startswith("/cdn")] == [None, None]


def test_a_file_is_resolved_again_only_when_its_link_expires(hub):
    store = opened(hub)
    for hub.signature in ("first", "first", "second", "second"):
        assert store.read("model.safetensors", 1, 1) == b"\1"
    assert sum("/resolve/" in path for path, _ in hub.requests) == 2


def test_passing_faults_are_retried_and_an_ignored_range_is_not_believed(hub):
    store = opened(hub)
    hub.faults = [503, 429, "short"]
    assert (store.read("model.safetensors", 1, 2), hub.faults) == (b"\1\2", [])
    hub.faults = [200]
    with pytest.raises(StorageError, match="ignores byte ranges"):
        store.read("model.safetensors", 1, 2)


def test_the_hub_is_read_only(hub):
    with pytest.raises(InputError, match="read only"):
        opened(hub).create("claim", b"")
