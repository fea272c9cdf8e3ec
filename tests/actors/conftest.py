import logging

import pytest
from reshard_actors.cluster import connect

from tests.support.ray_cluster import ray_cluster


@pytest.fixture(scope="module")
def head():
    """A cluster of one node with no CPUs, which this process has joined."""
    with ray_cluster() as running, connect():
        yield running


@pytest.fixture
def lines():
    """What reshard logs, as it comes."""
    said, log = [], logging.getLogger("reshard")
    handler, level = logging.Handler(), log.level
    handler.emit = lambda record: said.append(record.getMessage())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    yield said
    log.setLevel(level)
    log.removeHandler(handler)
