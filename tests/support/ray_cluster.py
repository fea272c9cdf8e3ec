"""Several Ray nodes on this machine."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path
from unittest import mock

from tests.support.servers import free_port

GIB = 1 << 30


@contextlib.contextmanager
def ray_cluster(dashboard_port=None):
    """A head with no CPUs, which RAY_ADDRESS names. `grow(cluster)` adds nodes. A dashboard port allows jobs."""
    from ray.cluster_utils import Cluster

    token = Path.home() / ".ray/auth_token"  # the home is scripts/offline's
    if not token.exists():
        token.parent.mkdir(0o700, exist_ok=True)
        token.touch(0o600)
        token.write_text(secrets.token_hex(32))
    # A job finds its cluster by a file in Ray's folder, which another test's cluster would overwrite.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_TMPDIR=folder),
    ):
        cluster = Cluster(shutdown_at_exit=False)
        try:
            # Notice a dead node in seconds.
            health = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
            dashboard = {"include_dashboard": bool(dashboard_port), "dashboard_port": dashboard_port}
            dashboard["dashboard_agent_listen_port"] = free_port()  # another test's cluster may hold the usual one
            cluster.add_node(num_cpus=0, object_store_memory=80 << 20, _system_config=health, **dashboard)
            os.environ["RAY_ADDRESS"] = cluster.address
            yield cluster
        finally:
            cluster.shutdown()


def grow(cluster, cpus=1, gpus=0, **options):
    return cluster.add_node(num_cpus=cpus, num_gpus=gpus, memory=4 * GIB, object_store_memory=80 << 20, **options)
