import pytest

from actors.cluster import Node
from actors.sizing import Request, size
from reshard.errors import InputError

GIB = 1 << 30
HEAD = Node("head", "head", cpus=0, gpus=0, memory=8 * GIB)
CPU = Node("cpu", "cpu", cpus=4, gpus=0, memory=3 * GIB)
GPU = Node("gpu", "gpu", cpus=16, gpus=4, memory=64 * GIB)


def test_one_mover_a_cpu_as_far_as_memory_goes():
    assert size([HEAD, CPU, CPU], GIB // 2, None, may_grow=False) == Request(8, 1, frozenset())
    assert size([HEAD, CPU, CPU], GIB, None, may_grow=False).movers == 6


def test_gpu_nodes_are_used_only_when_no_other_will_do():
    assert size([CPU, GPU], GIB, None, may_grow=False) == Request(3, 1, frozenset({"gpu"}))
    assert size([HEAD, GPU], GIB, None, may_grow=False) == Request(16, 1, frozenset())
    assert size([CPU, GPU], 4 * GIB, None, may_grow=False) == Request(16, 1, frozenset())


def test_movers_share_cpus_only_where_no_node_can_be_added():
    assert size([CPU], GIB // 4, 12, may_grow=False) == Request(12, 0.333, frozenset())
    assert size([CPU], GIB // 4, 12, may_grow=True) == Request(12, 1, frozenset())
    assert size([HEAD], GIB, None, may_grow=True).movers == 1


@pytest.mark.parametrize(
    ("nodes", "memory", "workers", "says"),
    [
        ([HEAD], GIB, None, "none offers a CPU"),
        ([HEAD, CPU], 4 * GIB, None, "the largest has 3072 MiB. Lower --memory-per-worker"),
        ([CPU], GIB, 4, "never hold 4 movers of 1024 MiB: its nodes have room for 3"),
    ],
)
def test_a_request_that_can_never_be_met_is_explained(nodes, memory, workers, says):
    with pytest.raises(InputError, match=says):
        size(nodes, memory, workers, may_grow=False)
