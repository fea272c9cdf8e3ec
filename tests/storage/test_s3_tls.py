"""MinIO over TLS, with a certificate that a private CA signed."""

import pickle
import shutil

import pytest

import reshard
from reshard.errors import StorageError
from reshard.storage import open_store
from tests.support import plain_model
from tests.support.hub import mock_hub
from tests.support.minio import s3_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    with s3_server(folder, tls=True) as server:
        yield server.new_bucket()
    shutil.rmtree(folder)


def without_the_ca(bucket):
    return {name: value for name, value in bucket.options.items() if name != "verify"}


def test_a_model_goes_from_the_hub_to_the_bucket_and_back(bucket, tmp_path):
    source, url = plain_model.save(tmp_path / "in"), f"{bucket.url}/out"
    with mock_hub() as hub:
        hub.commit_folder(source)
        sides = {"src_options": {"endpoint": hub.endpoint}, "dst_options": bucket.options}
        reshard.convert("hf://org/model", url, "megatron", tp=2, executor="local", **sides)
    assert (set(hub.resolves.values()), hub.forbidden) == ({1}, 0)
    reshard.convert(url, tmp_path / "back", "hf", executor="local", src_options=bucket.options)
    reshard.convert(source, tmp_path / "straight", "hf", executor="local")
    assert (tmp_path / "back/model.safetensors").read_bytes() == (tmp_path / "straight/model.safetensors").read_bytes()


def test_an_untrusted_certificate_is_named(bucket):
    with pytest.raises(StorageError, match=r"certificate is not trusted \(unable to get local issuer.*AWS_CA_BUNDLE"):
        open_store(bucket.url, without_the_ca(bucket)).files()
    assert open_store(f"{bucket.url}/absent", bucket.options | {"verify": "false"}).files() == {}


@pytest.mark.parametrize("named_by", ["AWS_CA_BUNDLE", "verify", "client_kwargs.verify"])
def test_a_mover_trusts_the_drivers_ca_without_its_file_or_its_variable(named_by, bucket, tmp_path, monkeypatch):
    ca, options = shutil.copy(bucket.server.ca, tmp_path), without_the_ca(bucket)
    with monkeypatch.context() as driver:
        if named_by == "AWS_CA_BUNDLE":
            driver.setenv(named_by, ca)
        else:
            options[named_by] = ca
        sent = pickle.dumps(open_store(bucket.url, options))
    shutil.rmtree(tmp_path)
    pickle.loads(sent).put(named_by, b"x")
    assert bucket.read(named_by) == b"x"
