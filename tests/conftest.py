"""Keeps the whole run on loopback, shares the tests out among workers, and starts the servers that tests share."""

import gc
import shutil

import pytest

from tests import sampling
from tests.sample import SAMPLE
from tests.support import emulators
from tests.support.minio import s3_server
from tests.support.offline import go_offline
from tests.support.proxy import FaultProxy

go_offline()

# Their tests share frameworks that are slow to start, so each folder stays on one worker. They start first.
TOGETHER = ("tests/engines/", "tests/forward/", "tests/oracle/", "tests/formats/megatron/optimizer/")


def _scope(nodeid):
    return next((folder for folder in TOGETHER if nodeid.startswith(folder)), nodeid.partition("::")[0])


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run only the cases that tests/sample.py names")


@pytest.hookimpl(tryfirst=True)  # before -k and -m, which would hide cases that the sample names
def pytest_collection_modifyitems(config, items):
    skipped, config.stash[sampling.STALE] = sampling.left_out(items, SAMPLE)
    if config.getoption("sample"):
        config.hook.pytest_deselected(items=list(skipped))
        items[:] = [item for item in items if item not in skipped]
    items.sort(key=lambda item: _scope(item.nodeid) not in TOGETHER)
    gc.freeze()  # or every full collection scans torch and transformers


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadScopeScheduling

    class ByFolderOrFile(LoadScopeScheduling):
        _split_scope = staticmethod(_scope)

    return ByFolderOrFile(config, log)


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
