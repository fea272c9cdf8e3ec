import pytest

from tests.support import plain_model, trials


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """Large enough for S3 parts."""
    return plain_model.save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="package")
def references(model, tmp_path_factory):
    return trials.undisturbed(model, tmp_path_factory.mktemp("references"))
