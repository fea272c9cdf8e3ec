"""A failure that a rerun cannot cure does not advise one."""

import base64
import pickle
import re

import pytest

from reshard.errors import StorageError
from reshard.storage import open_store
from tests.support.servers import free_port

pytestmark = pytest.mark.slow
BRIEFLY = {"attempts": 2, "backoff": 0.001}


def failure(store):
    with pytest.raises(StorageError) as raised:
        store.put("file", b"x")
    return str(raised.value)


def test_a_missing_bucket_or_wrong_keys_in_any_store(bucket, gcs_server, azure_server):
    wrong_key = f"AccountKey={base64.b64encode(bytes(32)).decode()}"
    wrong_account = re.sub("AccountKey=[^;]*", wrong_key, azure_server.options["connection_string"])
    gcs_server.reset()
    azure_server.reset()
    for url, options in [
        ("s3://absent", bucket.options),
        (bucket.url, bucket.options | {"secret": "not-the-secret"}),
        ("gs://absent/out", gcs_server.options),
        ("az://absent/out", azure_server.options),
        ("az://models/out", {"connection_string": wrong_account}),
    ]:
        assert "again" not in failure(open_store(url, options | BRIEFLY))


def test_an_endpoint_that_this_process_has_never_reached(bucket):
    store = open_store(bucket.url, bucket.options | BRIEFLY | {"endpoint_url": f"http://127.0.0.1:{free_port()}"})
    for process in (store, pickle.loads(pickle.dumps(store))):
        assert failure(process).endswith("Check the endpoint and the network.")


def test_keys_that_have_expired_unlike_a_store_that_is_down(bucket, proxy):
    store = open_store(bucket.url, proxy.options | BRIEFLY)
    store.files()
    proxy.rule = lambda request: "expired"
    assert failure(store).endswith("Renew them.")
    proxy.rule = lambda request: "internal"
    assert failure(store).endswith("run the same command again.")
