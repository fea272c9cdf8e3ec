"""Three Megatrons. Each starts when a test first asks for it, and serves the rest of the run."""

import functools
import json

import pytest

from tests.oracle import reference
from tests.oracle.judge import Judge


@pytest.fixture(scope="package")
def plain(tmp_path_factory):
    """The megatron-core of this environment, without Transformer Engine."""
    with Judge("core", [], tmp_path_factory.mktemp("plain") / "log") as judge:
        yield judge


@pytest.fixture(scope="package")
def engine(tmp_path_factory):
    """The same, with Transformer Engine."""
    with Judge("core", ["transformer-engine"], tmp_path_factory.mktemp("engine") / "log") as judge:
        yield judge


@pytest.fixture(scope="package")
def trainer(tmp_path_factory):
    """Megatron-LM from the newest megatron-core, with Transformer Engine."""
    with Judge("starting", ["transformer-engine", "megatron-newest"], tmp_path_factory.mktemp("lm") / "log") as judge:
        yield judge


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """models(family, **changes) gives a Reference, made once."""

    @functools.cache
    def make(family, changes):
        return reference.make(tmp_path_factory.mktemp(family), family, **json.loads(changes))

    return lambda family, **changes: make(family, json.dumps(changes, sort_keys=True))
