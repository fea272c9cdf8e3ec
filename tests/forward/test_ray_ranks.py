"""Ranks on Ray: the device, the nodes' packages, the wait, and a caller that holds what they need."""

import contextlib
import os
import re
import socket
from unittest import mock

import pytest
import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from reshard_actors import verifiers
from reshard_actors.cluster import connect, nodes
from reshard_actors.verifiers import gpu_index, interface_of, ray_group

import reshard
from reshard.api import _forward as forward
from reshard.api.options import parse
from reshard.errors import InputError, StorageError
from tests.forward.helpers import convert, open_side
from tests.support import tiny
from tests.support.ray_cluster import GIB, grow, ray_cluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    """One node with a CPU, which claims two GPUs and leaves both visible to every actor."""
    with mock.patch.dict(os.environ, RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1"):
        del os.environ["GLOO_SOCKET_IFNAME"]
        with ray_cluster() as made:
            grow(made, cpus=1, gpus=2)
            made.wait_for_nodes()
            with connect():
                yield made


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("hf"), "llama")


@pytest.mark.parametrize(("visible", "given", "index"), [(None, 3, 3), ("5", "5", 0), ("4,6,7", "7", 2)])
def test_a_rank_finds_its_gpu_among_the_visible(visible, given, index, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpu_index(given) == index


def test_each_rank_takes_its_own_gpu_and_the_interface_of_its_node(cluster):
    with ray_group(print) as ranks:
        ranks.start(4, 2)
        asked = [a.__ray_call__.remote(lambda own: (own._gpu, os.environ["GLOO_SOCKET_IFNAME"])) for a in ranks._actors]
        gpus, interfaces = zip(*ray.get(asked), strict=True)
    assert (set(gpus[:2]), gpus[2:], set(interfaces)) == ({0, 1}, gpus[:2], {socket.if_indextoname(1)})
    assert interface_of("192.0.2.1") is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_gpu_that_torch_cannot_use_is_refused_with_nothing_written(cluster, source, tmp_path):
    with pytest.raises(InputError, match=r"cannot use GPU \d of .*--device cpu"):
        reshard.convert(source, tmp_path / "out", "megatron", verify="forward", executor="ray")
    assert not (tmp_path / "out").exists()


def test_a_caller_that_holds_everything_finishes_on_the_cpu_or_is_told_at_once(cluster, source, tmp_path):
    sides = open_side(source), open_side(convert(source, tmp_path / "out", tp=2))

    class Trainer:
        def check(self, device):
            options = parse("verify", "", {"executor": "ray", "device": device})
            return forward.ForwardCheck(options, "fp32", None, print).compare(*sides)

    placement = ray.util.placement_group([{"CPU": 1, "GPU": 2}])
    seat = PlacementGroupSchedulingStrategy(placement, placement_group_capture_child_tasks=True)
    trainer = ray.remote(num_cpus=1, num_gpus=1, scheduling_strategy=seat)(Trainer).remote()
    worker = {"ray.io/node-id": next(node.id for node in nodes() if node.cpus)}
    hoard = ray.util.placement_group([{"memory": 4 * GIB}], bundle_label_selector=[worker])
    try:
        ray.get(hoard.ready())
        with pytest.raises(StorageError, match="too little free for 3 ranks of 500 MiB"):
            ray.get(trainer.check.remote("cpu"))
        ray.util.remove_placement_group(hoard)
        with pytest.raises(InputError, match="all 2 GPUs of the cluster are held"):
            ray.get(trainer.check.remote("gpu"))
        result = ray.get(trainer.check.remote("auto"))
        assert (result["ok"], result["device"], result["world_size"]) == (True, "cpu", 2)
    finally:
        ray.kill(trainer)
        ray.util.remove_placement_group(placement)


def test_nodes_that_are_not_up_are_not_launched_in_advance_and_the_wait_is_logged(cluster, source, group, monkeypatch):
    monkeypatch.setenv("RESHARD_NODE_TYPES", "{big: {max_workers: 1, resources: {CPU: 8, GPU: 8}}}")
    monkeypatch.setenv("RESHARD_WAIT_SECONDS", "2")
    monkeypatch.setattr(verifiers, "WAITING_SECONDS", 0.2)
    monkeypatch.setattr(forward, "LocalGroup", lambda device: contextlib.nullcontext(group))
    said, side = [], open_side(source)
    with monkeypatch.context() as patch:
        patch.setattr(verifiers, "nodes", lambda: [node for node in nodes() if not node.gpus])
        options = parse("verify", "", {"executor": "ray"})
        forward.ForwardCheck(options, "fp32", None, said.append).dry_run(side, side, converting=True)
    assert len(said) == 1
    assert "both models are built here" in said[0]
    with pytest.raises(StorageError, match="could not place 8 ranks of 1 GPU"), ray_group(said.append) as ranks:
        ranks.start(8, 8)
    assert re.match(r"Waiting for 8 ranks of 1 GPU and 500 MiB: \d s so far, 2 s at most", said[2])


def test_a_node_that_lacks_a_package_is_named_with_nothing_written(cluster, source, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['megatron'] = None\n")
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", ".")])):
        bare = grow(cluster, cpus=1)
    cluster.wait_for_nodes()
    try:
        with pytest.raises(InputError, match=rf"needs megatron-core\. .* on .*\(node {bare.node_id[:8]}\)"):
            reshard.convert(source, tmp_path / "out", "megatron", verify="forward", executor="ray", device="cpu")
        assert not (tmp_path / "out").exists()
    finally:
        cluster.remove_node(bare)
