"""Keeps the whole run on loopback, shares the tests out among workers, and starts the servers that tests share."""

import gc
import shutil

import pytest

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
    parser.addoption("--sample", action="store_true", help="of a test marked `sample`, run only the cases it names")


def _case(item):
    """The id that pytest prints in brackets, or None for a test with no parameters."""
    return item.callspec.id if hasattr(item, "callspec") else None


def _in_sample(item):
    mark = item.get_closest_marker("sample")
    return mark is None or _case(item) in mark.args


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(name):
    """Refuse a `sample` mark that names no case. Only here are all of a test's cases seen, whatever was selected."""
    items = yield
    if isinstance(items, list) and items and (mark := items[0].get_closest_marker("sample")):
        unknown = set(mark.args) - {_case(item) for item in items}
        if unknown or not mark.args:
            pytest.fail(f"The sample of {name} must name cases that exist. Unknown: {sorted(unknown)}", pytrace=False)
    return items


def pytest_collection_modifyitems(config, items):
    if config.getoption("sample"):
        config.hook.pytest_deselected(items=[item for item in items if not _in_sample(item)])
        items[:] = filter(_in_sample, items)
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
