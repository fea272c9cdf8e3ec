"""A worker that misses its Google credentials looks again, if the driver had some."""

import datetime
import pickle
import uuid

import pytest
from gcsfs.core import GCSFileSystem
from google.auth.exceptions import DefaultCredentialsError
from google.oauth2.credentials import Credentials

from reshard.errors import StorageError
from reshard.storage import open_store

pytestmark = pytest.mark.slow


@pytest.fixture
def misses(monkeypatch):
    """Each look for the default credentials takes one item of this list and fails, until it is empty."""
    misses = []

    def default(**settings):
        if misses:
            raise DefaultCredentialsError(misses.pop())
        expiry = datetime.datetime.now() + datetime.timedelta(days=2)  # older gcsfs refreshes a token that has none
        return Credentials("a-token", expiry=expiry), "test"

    def off_the_cloud(credentials):
        raise ValueError("this is no machine of Google's")

    # Older gcsfs asks the metadata server whatever NO_GCE_CHECK says.
    monkeypatch.setattr("gcsfs.credentials.GoogleCredentials._connect_cloud", off_the_cloud)
    monkeypatch.setattr("gcsfs.credentials.gauth.default", default)
    monkeypatch.setattr("gcsfs.credentials.GoogleCredentials.tokens", {})
    GCSFileSystem.clear_instance_cache()
    yield misses
    GCSFileSystem.clear_instance_cache()


def opened(server, denial):
    server.reset()
    server.rule = lambda request: None if "authorization" in map(str.lower, request.headers) else denial
    options = {name: value for name, value in server.options.items() if name != "token"}
    return open_store(f"{server.url}/{uuid.uuid4().hex}", options | {"backoff": 0.001, "attempts": 4})


def on_a_worker(store):
    GCSFileSystem.clear_instance_cache()
    return pickle.loads(pickle.dumps(store))


@pytest.mark.parametrize("denial", [(401, "Anonymous caller"), (403, "Anonymous caller")])
def test_a_worker_finds_them_at_a_later_try(denial, gcs_server, misses):
    store = on_a_worker(opened(gcs_server, denial))
    misses += ["busy"] * 2
    store.put("file", b"data")
    assert store.get("file") == b"data" and gcs_server.injected[denial] == 2
    misses += ["absent"] * 4
    with pytest.raises(StorageError, match=r"found no Google credentials.*Give every node"):
        on_a_worker(store).get("file")


def test_a_driver_that_had_none_is_refused_at_once(gcs_server, misses):
    misses.append("absent")
    with pytest.raises(StorageError, match="Check this side's credentials"):
        opened(gcs_server, (401, "Anonymous caller")).put("file", b"data")
    assert gcs_server.injected.total() == 1
