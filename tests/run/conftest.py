import pytest

from tests.run.changes import SMALL
from tests.support import plain_model, trials


@pytest.fixture
def source(tmp_path):
    return plain_model.save(tmp_path / "in", **SMALL)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Large enough for S3 parts."""
    return plain_model.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="package")
def references(model, tmp_path_factory):
    return trials.undisturbed(model, tmp_path_factory.mktemp("references"))
