"""How many ranks run, where they run, and how they fail."""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys

import pytest
from reshard_actors.cluster import Node
from reshard_actors.placement import bundle, less_gpus, usable
from reshard_actors.verifiers import ray_group

import reshard
from reshard.errors import InputError, StorageError
from reshard.forward.driver.session import Assignment, Session
from reshard.forward.driver.sizing import plan_pair
from reshard.forward.group import RANK_BYTES, Capacity
from reshard.forward.records import EMBEDDING, RunSpec
from reshard.forward.request import Side, Sizes
from reshard.layout import Layout
from reshard.storage.local import LocalStore
from tests.forward.helpers import convert, edit, located, open_side
from tests.support import tiny
from tests.support.ray_cluster import grow, ray_cluster

GIB = 1 << 30
DEEPSEEK = Sizes(layers=61, hidden=7168, heads=128, kv_heads=128, head_dim=128, ffn=18432, vocabulary=129280)
DEEPSEEK = DEEPSEEK._replace(experts=256, expert_ffn=2048)


@pytest.mark.parametrize(
    ("capacity", "layout"),
    [
        (Capacity(1024, 0, 0), "TP2 x EP64 x ETP1"),
        (Capacity(8, 0, 0), "TP2 x EP8 x ETP1"),
        (Capacity(1, 0, 0), "TP1"),
        (Capacity(0, 2, 24 * GIB), "TP2 x EP8 x ETP1"),
        (Capacity(0, 64, 4 * GIB), "TP1"),
    ],
)
def test_the_layout_shrinks_to_the_hardware(capacity, layout):
    run = planned(Layout(tp=2, pp=16, ep=64, etp=1), capacity).target
    assert (str(run.layout), run.ranks) == (layout, run.layout.world_size)


def planned(layout, capacity):
    source = Side("hf", LocalStore("."), Layout(), config={}, side_files={}, sizes=DEEPSEEK)
    return plan_pair(source, dataclasses.replace(source, format="megatron", layout=layout), "fp32", capacity)


@pytest.mark.parametrize(
    ("capacity", "ranks"),
    [(Capacity(16, 0, 0, 2, idle=16), 16), (Capacity(0, 1024, 2048 * GIB, 16, idle=1024), 128)],
)
def test_both_sides_spread_over_all_that_is_idle(capacity, ranks):
    runs = planned(Layout(ep=4), capacity)
    assert (runs.reference.all_ranks, runs.target.all_ranks, runs.gpus(capacity)) == (ranks, ranks, capacity.gpus)
    assert runs.target.layout == Layout(ep=4)


def test_ranks_take_gpus_that_the_cluster_has_or_may_add_and_else_share_cpus():
    cpu, gpu = Node("", "cpu", 2, 0, 16 * GIB), Node("", "gpu", 8, 4, 64 * GIB)
    assert bundle(usable([cpu], []), 8)["CPU"] == 0.25
    assert (
        bundle(usable([cpu, gpu], []), 4)
        == bundle(usable([cpu], [cpu, gpu, gpu]), 8)
        == {"GPU": 1, "memory": RANK_BYTES}
    )
    with pytest.raises(InputError, match="8 ranks need 8 GPUs, and this cluster can have 4"):
        bundle([gpu], 8)
    with pytest.raises(InputError, match=r"can never hold 64 ranks.*room for 32"):
        bundle([cpu], 64)


def test_the_device_narrows_the_nodes():
    cpu, gpu = Node("", "cpu", 2, 0, 16 * GIB), Node("", "gpu", 8, 4, 64 * GIB)
    assert bundle(usable([cpu, gpu], [], "cpu"), 10)["CPU"] == 1
    assert usable([cpu], [gpu], "cpu") == [cpu]
    assert usable([cpu], [gpu], "gpu") == [gpu]
    with pytest.raises(InputError, match=r"--device gpu.*RESHARD_NODE_TYPES, or use --device cpu"):
        usable([cpu], [cpu], "gpu")
    assert [node.gpus for node in less_gpus([cpu, gpu, gpu], 5)] == [0, 0, 3]


def test_a_missing_extra_is_named_with_its_install_line(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "transformers" else object())
    with pytest.raises(InputError, match=r"needs transformers\. Run `pip install 'reshard\[verify\]'`"):
        reshard.verify("a", "b", level="forward", executor="local")


@pytest.mark.slow
def test_when_one_rank_fails_the_one_that_waits_for_it_is_stopped(group, run, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    side = open_side(convert(source, tmp_path / "out", tp=2))
    Session(group, 2, 0).open(Assignment(side, RunSpec(side.layout, 2)))
    with pytest.raises(StorageError, match=r"Rank 1 .* failed, and the others were stopped: AttributeError"):
        group.run({0: ("trace", (EMBEDDING, [1, 2], None, None)), 1: ("absent", ())})
    assert run(source, side)["ok"]


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_imports_no_torch(tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    (tmp_path / "script.py").write_text(
        "import json, sys, reshard\n"
        "done = reshard.convert(*sys.argv[1:], to='megatron', pp=2, verify='forward', executor='local')\n"
        "print(json.dumps([done.to_dict()['world_size'], 'torch' in sys.modules]))\n"
    )
    command = [sys.executable, tmp_path / "script.py", source, tmp_path / "out"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": os.getcwd()})
    assert json.loads(output) == [2, False]


@pytest.mark.slow
def test_on_ray(run, tmp_path, monkeypatch):
    import ray

    source = tiny.save(tmp_path / "hf", "mixtral")
    target = convert(source, tmp_path / "out", ep=2)
    with ray_cluster() as cluster:
        with pytest.raises(InputError, match="No node of this Ray cluster"), ray_group(print):
            pass
        grow(cluster, cpus=1)
        cluster.wait_for_nodes()
        with ray_group(print) as ranks:
            result = run(source, target, on=ranks)
            assert (located(result), result["world_size"]) == (None, 2)
            edit(source, lambda tensors: tensors["model.layers.0.block_sparse_moe.experts.3.w3.weight"].neg_())
            assert located(run(source, target, on=ranks)) == (0, "expert", 3)

            monkeypatch.setenv("RESHARD_WAIT_SECONDS", "0.5")
            with pytest.raises(StorageError, match="could not place 1 rank of 1 CPU"), ray_group(print) as crowded:
                crowded.start(1, 0)

            ray.kill(ranks._actors[1])
            with pytest.raises(StorageError, match=r"Rank 1 .* died"):
                run(source, target, on=ranks)
            assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}

        grow(cluster, cpus=0, gpus=2)  # as Ray counts them: no actor is asked to use one
        cluster.wait_for_nodes()
        monkeypatch.delenv("RESHARD_WAIT_SECONDS")
        with ray_group(print) as ranks:
            assert ranks.start(4, ranks.capacity().gpus) == 4  # a rank of each side on each
            assert [seat["GPU"] for seat in ranks._placement.bundle_specs] == [1, 1]
