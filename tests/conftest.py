"""Keeps the whole run on loopback, and starts the servers that tests share."""

import shutil

import pytest

from tests.support.minio import s3_server
from tests.support.offline import go_offline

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
