"""Each engine starts when a test first asks for it, and serves the rest of the run."""

import contextlib
import functools
import json
from pathlib import Path

import pytest

from reshard import engines
from tests.engines import wide_twins
from tests.engines.judge import Engine, Transformers
from tests.engines.process import EngineProcess


def pytest_itemcollected(item):
    if {engines.VLLM, engines.SGLANG, "engine", "loader"} & set(item.fixturenames):
        item.add_marker(pytest.mark.slow)


def _running(name, tmp_path_factory):
    with contextlib.closing(EngineProcess(name, tmp_path_factory.mktemp(name))) as process:
        yield Engine(name, process)


@pytest.fixture(scope="package")
def vllm(tmp_path_factory):
    yield from _running(engines.VLLM, tmp_path_factory)


@pytest.fixture(scope="package")
def sglang(tmp_path_factory):
    yield from _running(engines.SGLANG, tmp_path_factory)


@pytest.fixture(params=[engines.VLLM, engines.SGLANG])
def engine(request):
    """Each engine in turn. To choose: @pytest.mark.parametrize("engine", ["sglang"], indirect=True)."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=list(engines.ENGINES))
def loader(request):
    """transformers and each engine in turn."""
    if request.param == engines.TRANSFORMERS:
        return Transformers()
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="package")
def wide(tmp_path_factory):
    """wide(family, **changes) gives the folder of a wide twin, made once. Copy it before you change it."""

    @functools.cache
    def make(family: str, changes: str) -> Path:
        return wide_twins.save(tmp_path_factory.mktemp(family) / "hf", family, **json.loads(changes))

    return lambda family, **changes: make(family, json.dumps(changes, sort_keys=True))
