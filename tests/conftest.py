"""Keeps the whole run on loopback, and starts the servers that tests share."""

import shutil

import pytest

from tests.support import emulators
from tests.support.minio import s3_server
from tests.support.offline import go_offline
from tests.support.proxy import FaultProxy

go_offline()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minio")
    with s3_server(folder) as server:
        yield server
    shutil.rmtree(folder)


@pytest.fixture
def bucket(minio):
    """A new, empty bucket. See tests.support.minio.Bucket."""
    made = minio.new_bucket()
    yield made
    made.empty()


@pytest.fixture
def proxy(minio):
    """A way to the S3 server that can inject faults. See tests.support.proxy.FaultProxy."""
    with FaultProxy(minio) as running:
        yield running


@pytest.fixture(scope="session")
def gcs_server(tmp_path_factory):
    with emulators.gcs(tmp_path_factory.mktemp("gcs")) as server:
        yield server


@pytest.fixture(scope="session")
def azure_server(tmp_path_factory):
    with emulators.azure(tmp_path_factory.mktemp("azure")) as server:
        yield server


@pytest.fixture
def gcs(gcs_server):
    """A bucket's URL and its options."""
    gcs_server.reset()
    return gcs_server.url, gcs_server.options


@pytest.fixture
def azure(azure_server):
    """A container's URL and its options."""
    azure_server.reset()
    return azure_server.url, azure_server.options
