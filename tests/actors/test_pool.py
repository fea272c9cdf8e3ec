"""The Ray executor on a cluster of a head, two CPU nodes and one that claims a GPU."""

import itertools
import time

import pytest
import ray

from actors.cluster import connect
from actors.pool import RayExecutor, _Seat
from reshard.errors import InputError, StorageError
from reshard.planner import bundles
from reshard.run.worker import Setup
from reshard.storage import open_store
from tests.support.ray_cluster import grow, ray_cluster
from tests.support.tasks import AppendSlowly, Locate, Refuse, Write

pytestmark = pytest.mark.slow
MEMORY = 256 << 20


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster() as running:
        running.cpu_nodes = {grow(running).node_id for _ in range(2)}
        grow(running, gpus=1)
        with connect():
            yield running


@pytest.fixture
def pool(cluster, tmp_path):
    with RayExecutor(Setup((open_store(tmp_path),), MEMORY)) as executor:
        yield executor


def test_movers_spread_over_cpu_nodes_and_take_tasks_lazily(cluster, pool):
    places = list(pool.on_every_node(Locate()).values())
    assert {place["node"] for place in places} == cluster.cpu_nodes
    assert all(place["resources"] == {"CPU": 1, "memory": MEMORY} and not place["torch"] for place in places)
    taken = itertools.count()
    next(pool.run(Locate() for _ in taken))
    assert next(taken) == pool.workers * 2  # on a disk, one runs in each mover and one waits
    with pytest.raises(InputError) as refusal:
        list(pool.run([Refuse()]))
    assert (type(refusal.value), str(refusal.value)) == (InputError, "Not on this node.")


def test_dead_movers_are_replaced_but_not_for_ever(pool, tmp_path, monkeypatch, capfd):
    results = sorted(pool.run(Write(str(n), kills=2 * (n == 3)) for n in range(12)))
    assert results == [(n, str(n)) for n in range(12)]
    assert len(list((tmp_path / "died").iterdir())) >= 2
    monkeypatch.setattr("actors.pool.MAX_DEATHS", 2)
    with pytest.raises(StorageError, match="2 movers died on the same unit"):
        list(pool.run([Write("poison", kills=9)]))
    assert capfd.readouterr().out == ""


def test_a_long_job_takes_few_calls_and_survives_a_death_inside_one(pool, monkeypatch):
    sizes, send = [], _Seat.send
    monkeypatch.setattr(_Seat, "send", lambda seat, tasks: (sizes.append(len(tasks)), send(seat, tasks))[1])
    monkeypatch.setattr(bundles, "FEW_CALLS", 10)
    assert len(list(pool.run([Locate()] * 1000))) == 1000
    assert len(sizes) == bundles.calls(1000, pool.workers) < 120
    assert (sizes[0], sizes[-pool.workers * bundles.WINDOW]) == (bundles.LARGEST, 1)
    results = sorted(pool.run([Write(str(n), kills=n == 3) for n in range(100)]))
    assert results == [(n, str(n)) for n in range(100)]


def test_a_node_that_joins_gets_work_once_it_passes_the_checks(cluster, pool):
    def until_seen(node):
        return any(place["node"] == node.node_id for _, place in pool.run(Locate(0.05) for _ in range(10_000)))

    joined = grow(cluster)
    assert until_seen(joined)
    cluster.remove_node(joined)
    pool.on_every_node(Refuse(tuple(cluster.cpu_nodes)))
    joined = grow(cluster)
    with pytest.raises(InputError, match="Not on this node"):
        until_seen(joined)
    cluster.remove_node(joined)


def test_closing_stops_the_writing_and_frees_the_cluster(pool, tmp_path):
    log = tmp_path / "log"
    next(pool.run([AppendSlowly(log), Locate(0.2)]))
    while not log.exists():
        time.sleep(0.01)
    pool.close()
    written = log.stat().st_size
    while ray.available_resources().get("CPU") != ray.cluster_resources()["CPU"]:
        time.sleep(0.05)
    time.sleep(0.1)
    assert log.stat().st_size == written


def test_a_cluster_that_stays_busy_is_explained(cluster, monkeypatch):
    monkeypatch.setenv("RESHARD_WAIT_SECONDS", "1")
    others = ray.util.placement_group([{"CPU": 1}] * 3)
    assert others.wait(60)
    with RayExecutor(Setup((), MEMORY)) as pool, pytest.raises(StorageError, match="the cluster has 0 CPUs"):
        list(pool.run([Locate()]))
    ray.util.remove_placement_group(others)
