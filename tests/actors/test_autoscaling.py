"""What Ray's own autoscaler would launch for our movers, on cluster.yaml and on deploy/rayjob.yaml."""

import dataclasses
import json
import time
from collections import Counter
from pathlib import Path

import pytest
import ray
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.schema import AutoscalerInstance
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.core.generated import autoscaler_pb2
from ray.core.generated.instance_manager_pb2 import Instance
from reshard_actors import cluster, logs
from reshard_actors.pool import RayExecutor
from reshard_actors.sizing import ClusterState, size

from reshard.errors import StorageError
from reshard.run.mover.worker import Setup
from tests.support.offline import ROOT
from tests.support.ray_cluster import GIB, grow
from tests.support.tasks import Locate

pytestmark = pytest.mark.slow
MEMORY = 512 << 20


@dataclasses.dataclass
class Deployment:
    config: dict
    movers: str  # the name of their node type
    cpus: int  # of one such node

    def launched(self, demand, running=()):
        config = AutoscalingConfig(self.config, skip_content_hash=True)
        request = SchedulingRequest(
            disable_launch_config_check=True,
            node_type_configs=config.get_node_type_configs(),
            max_num_nodes=config.get_max_num_nodes(),
            resource_requests=demand,
            current_instances=list(running),
        )
        return {launch.instance_type: launch.count for launch in ResourceDemandScheduler().schedule(request).to_launch}


@pytest.fixture(params=["launcher", "kuberay"])
def deployment(request, monkeypatch):
    """The autoscaler's config, with the driver knowing what it would know there."""
    if request.param == "kuberay":
        _, job = yaml.safe_load_all((ROOT / "deploy/rayjob.yaml").read_text())
        for name, value in yaml.safe_load(job["spec"]["runtimeEnvYAML"])["env_vars"].items():
            monkeypatch.setenv(name, value)
        resource = {"metadata": {"name": "reshard", "namespace": "default"}, "spec": job["spec"]["rayClusterSpec"]}
        return Deployment(_derive_autoscaling_config_from_ray_cr(resource), "movers", 30)
    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    for name, gib in (("mover", 64), ("verifier", 2048)):  # `ray up` asks EC2, and keeps 30% for objects
        config["available_node_types"][name]["resources"]["memory"] = int(gib * GIB * 0.7)
    monkeypatch.setattr(cluster, "_launcher_config", lambda: json.dumps(config))
    return Deployment(config, "mover", 32)


def demand_of(workers):
    """What Ray tells its autoscaler once an executor has asked for its movers."""
    client = ray._private.worker.global_worker.gcs_client

    def pending(count):
        deadline = time.monotonic() + 120
        while True:
            found = list(get_cluster_resource_state(client).pending_resource_requests)
            if sum(request.count for request in found) == count:
                return found
            assert time.monotonic() < deadline, found
            time.sleep(0.1)

    pending(0)
    with RayExecutor(Setup({}, MEMORY), workers) as pool:
        return pending(pool.workers)


def test_no_number_of_movers_launches_a_gpu_node(head, deployment, lines):
    most = 16 * deployment.cpus
    [demand] = demand_of(1000)
    assert demand.count == most
    assert f"Asking for {most} movers, not 1000: the cluster's CPU nodes can hold no more." in lines
    assert deployment.launched([demand]) == {deployment.movers: 16}
    demand.count = 1000  # as if the driver did not know the node types: the label alone is enough
    assert deployment.launched([demand]) == {deployment.movers: 16}
    del demand.request.label_selectors[:]
    assert sum(deployment.launched([demand]).values()) == 18


def test_without_workers_one_node_is_launched_and_a_busy_cpu_adds_none(head, deployment):
    [demand] = demand_of(None)
    assert (demand.count, deployment.launched([demand])) == (deployment.cpus, {deployment.movers: 1})

    node = dataclasses.replace(next(n for n in cluster.possible_nodes() if not n.gpus), id="up")
    free = {"CPU": node.cpus - 1, "memory": node.memory}
    total = free | {"CPU": node.cpus}
    state = autoscaler_pb2.NodeState(node_id=b"up", total_resources=total, available_resources=free)
    instance = Instance(instance_id="up", instance_type=deployment.movers, status=Instance.RAY_RUNNING, node_id="up")
    running = [AutoscalerInstance(cloud_instance_id="up", ray_node=state, im_instance=instance)]
    demand.count = size(
        ClusterState([node], True, cluster.possible_nodes(), {"up": tuple(free.values())}), MEMORY, None
    ).movers
    assert (demand.count, deployment.launched([demand], running)) == (deployment.cpus - 1, {})
    demand.count += 1
    assert deployment.launched([demand], running) == {deployment.movers: 1}


def test_the_wait_for_nodes_is_told_again_and_again(head, deployment, lines, monkeypatch):
    monkeypatch.setenv("RESHARD_WAIT_SECONDS", "1.5")
    monkeypatch.setattr(logs, "WAITING_SECONDS", 0)
    with RayExecutor(Setup({}, MEMORY), 4) as pool:
        wanted = "Waiting for 1 CPU and 512 MiB on one node, to start 4 movers"
        assert lines == [f"{wanted}: 0 s so far, 1.5 s at most."]
        with pytest.raises(StorageError, match=r"No mover has started in 1\.5 s") as failure:
            list(pool.run([Locate()]))
    assert "`ray status`" in str(failure.value)
    assert len(set(lines)) > 1


@pytest.mark.parametrize(("node_types", "grows"), [("", True), ("{}", False), ("{cpu: {max_workers: 1}}", True)])
def test_a_managed_cluster_grows_unless_its_node_types_say_otherwise(head, node_types, grows, monkeypatch):
    monkeypatch.setattr(cluster, "_managed_head", lambda: "head")
    monkeypatch.setenv("RESHARD_NODE_TYPES", node_types)
    assert (cluster.may_grow(), cluster.wait_seconds()) == (grows, 900 if grows else 120)


def test_a_driver_on_another_node_asks_the_head_and_leaves_verifiers_alone(head, tmp_path, monkeypatch):
    grow(head, cpus=1, gpus=1, labels={"ray.io/node-group": "verifier", cluster.ROLE: cluster.VERIFIER})
    config = Path.home() / cluster.LAUNCHER_CONFIG
    before = config.read_text()
    config.write_text((ROOT / "cluster.yaml").read_text())
    monkeypatch.setenv("HOME", str(tmp_path))
    try:
        assert Counter(node.name for node in cluster.possible_nodes()) == {"mover": 16, "verifier": 2}
    finally:
        config.write_text(before)
    [demand] = demand_of(1)  # it stays pending, though that node is idle
    assert demand.count == 1
