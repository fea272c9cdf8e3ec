"""Two Megatron-LMs. Each starts when a test first asks for it."""

import pytest

from tests.oracle.trainer import Trainer
from tests.support import golden


@pytest.fixture(scope="package")
def local(tmp_path_factory):
    """Without Transformer Engine. It trains, with torch's Adam."""
    with Trainer("local", tmp_path_factory.mktemp("local")) as trainer:
        yield trainer


@pytest.fixture(scope="package")
def te(tmp_path_factory):
    """With Transformer Engine's modules and its fused Adam. It builds, saves and loads, but runs no kernel."""
    with Trainer("te", tmp_path_factory.mktemp("te")) as trainer:
        yield trainer


@pytest.fixture
def flat(tmp_path):
    return golden.unpack("v021_llama_tp2dp2_optim_dp_reshardable", tmp_path) / "torch_dist"


@pytest.fixture
def named(tmp_path):
    """The same step as `flat`."""
    return golden.unpack("v021_llama_tp2dp2_optim_fully_reshardable", tmp_path) / "torch_dist"
