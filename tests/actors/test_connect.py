import os
import signal
from pathlib import Path

import pytest
import ray
from reshard_actors.cluster import LAUNCHER_CONFIG, connect
from reshard_actors.pool import RayExecutor

from reshard.run.mover.worker import Setup
from tests.support.tasks import Locate


@pytest.mark.slow
def test_a_private_ray_is_quiet_sees_the_users_home_and_leaves_no_trace(capfd):
    (Path.home() / ".users-own").touch()
    before = os.environ["HOME"], signal.getsignal(signal.SIGTERM)
    with connect():
        with RayExecutor(Setup({}, 1 << 20), workers=1) as pool:
            [(_, place)] = pool.run([Locate()])
        assert ray.is_initialized()
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert not ray.is_initialized()
    assert {".users-own", LAUNCHER_CONFIG} <= set(place["home"])
    assert (os.environ["HOME"], signal.getsignal(signal.SIGTERM)) == before
    assert capfd.readouterr().out == ""
