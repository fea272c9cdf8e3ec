import dataclasses

import pytest
from reshard_actors.cluster import Caller, Node
from reshard_actors.pool import share
from reshard_actors.sizing import ClusterState, MoverRequest, size

from reshard.errors import InputError

GIB = 1 << 30
HEAD = Node("head", "head", cpus=0, gpus=0, memory=8 * GIB, head=True)
CPU = Node("cpu", "cpu", cpus=4, gpus=0, memory=3 * GIB)
GPU = Node("gpu", "gpu", cpus=16, gpus=4, memory=64 * GIB)
VERIFIER = dataclasses.replace(GPU, reserved=True)
NONE = frozenset()


def test_one_mover_a_free_cpu_as_far_as_memory_goes():
    assert size(ClusterState([HEAD, CPU, CPU]), GIB // 2, None) == MoverRequest(8, 1, NONE)
    assert size(ClusterState([HEAD, CPU, CPU]), GIB, None).movers == 6
    assert size(ClusterState([CPU], free={"cpu": (3, 3 * GIB)}), GIB // 2, None).movers == 3
    assert size(ClusterState([CPU], free={"cpu": (4, GIB)}), GIB // 2, None).movers == 2
    assert size(ClusterState([CPU], free={"cpu": (0, GIB)}), GIB // 2, None).movers == 1  # which waits


def test_gpu_nodes_are_used_only_when_no_other_will_do_and_verifiers_never():
    assert size(ClusterState([CPU, GPU]), GIB, None) == MoverRequest(3, 1, frozenset({"gpu"}))
    assert size(ClusterState([HEAD, GPU]), GIB, None) == MoverRequest(16, 1, NONE)
    assert size(ClusterState([CPU, GPU]), 4 * GIB, None) == MoverRequest(16, 1, NONE)
    assert size(ClusterState([HEAD, VERIFIER], True, [CPU, VERIFIER]), GIB, None) == MoverRequest(3, 1, NONE)


def test_movers_share_cpus_only_where_no_node_can_be_added():
    assert size(ClusterState([CPU]), GIB // 4, 12) == MoverRequest(12, 0.333, NONE)
    assert size(ClusterState([CPU], free={"cpu": (2, 3 * GIB)}), GIB // 4, 4) == MoverRequest(4, 0.5, NONE)
    assert size(ClusterState([CPU], free={"cpu": (0, 0)}), GIB // 4, 4) == MoverRequest(4, 1, NONE)
    assert size(ClusterState([CPU], may_grow=True), GIB // 4, 12) == MoverRequest(12, 1, NONE)
    assert size(ClusterState([HEAD], may_grow=True), GIB, None).movers == 1


@pytest.mark.parametrize(
    ("state", "most"),
    [
        (ClusterState([HEAD], True, [CPU, CPU, GPU]), 8),
        (ClusterState([HEAD, CPU], True, [CPU, CPU, GPU], {"cpu": (3, 3 * GIB)}), 7),
        (ClusterState([dataclasses.replace(HEAD, cpus=2), CPU], True, [CPU, CPU]), 10),
        (ClusterState([HEAD], True, [GPU]), 100),  # the CPU types were not listed
        (ClusterState([HEAD], True, [CPU, Node("", "unsized", 0, 0, 0)]), 100),
    ],
)
def test_workers_stop_at_what_the_cpu_node_types_hold(state, most):
    assert size(state, GIB // 2, 100).movers == most


@pytest.mark.parametrize(
    ("held", "free", "workers", "may_grow", "movers", "on_caller"),
    [
        (4, 0, None, False, 0, 4),
        (4, 4, None, False, 0, 4),  # a task's CPUs look free while it waits
        (4, 0, None, True, 0, 4),
        (1, 3, None, False, 3, 1),
        (0, 0, None, False, 0, 1),  # its placement group, or its parent, holds them
        (4, 0, 2, False, 0, 2),
        (1, 1, 6, False, 1, 5),
        (1, 1, 6, True, 5, 1),
    ],
)
def test_a_caller_lends_its_cpus(held, free, workers, may_grow, movers, on_caller):
    state = ClusterState([CPU], may_grow, free={"cpu": (free, 3 * GIB)}, caller=Caller("cpu", held))
    assert size(state, GIB // 2, workers) == MoverRequest(movers, 1, NONE, on_caller)


@pytest.mark.parametrize(
    ("state", "memory", "workers", "says"),
    [
        (ClusterState([HEAD]), GIB, None, "none offers a CPU"),
        (ClusterState([HEAD], caller=Caller("head", 0)), GIB, None, "none offers a CPU"),
        (ClusterState([HEAD, VERIFIER]), GIB, None, "labelled reshard/role=verifier"),
        (ClusterState([HEAD, CPU]), 4 * GIB, None, "the largest has 3072 MiB. Lower --memory-per-worker"),
        (ClusterState([HEAD], True, [CPU, VERIFIER]), 4 * GIB, None, "the largest has 3072 MiB"),
        (ClusterState([CPU]), GIB, 4, "never hold 4 movers of 1024 MiB: its nodes have room for 3"),
        (ClusterState([CPU], caller=Caller("cpu", 4)), GIB, 4, "inside a Ray actor or task, 4 movers .* room for 3"),
    ],
)
def test_a_request_that_can_never_be_met_is_explained(state, memory, workers, says):
    with pytest.raises(InputError, match=says):
        size(state, memory, workers)


def test_the_first_node_to_start_leaves_work_for_the_others():
    assert share(1600, movers=64, started=64, asked=512, lanes=2) == 200
    assert share(400, movers=64, started=64, asked=512, lanes=2) == 128
    assert share(400, movers=64, started=512, asked=512, lanes=2) == 50
