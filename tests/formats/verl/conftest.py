import pytest

from tests.oracle.trainer import Trainer
from tests.oracle.verl import Verl


@pytest.fixture(scope="package")
def verl(tmp_path_factory):
    with Verl(tmp_path_factory.mktemp("verl")) as trainer:
        yield trainer


@pytest.fixture(scope="package")
def megatron(tmp_path_factory):
    with Trainer("local", tmp_path_factory.mktemp("megatron")) as trainer:
        yield trainer
