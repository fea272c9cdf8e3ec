"""The Ray executor on a cluster of a head, two CPU nodes and one that claims a GPU."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest
import ray
from reshard_actors.pool import RayExecutor

import reshard
from reshard.errors import InputError, StorageError
from reshard.run.executor import Backlog
from reshard.run.mover.worker import Setup
from reshard.storage import open_store
from tests.support import plain_model
from tests.support.ray_cluster import grow
from tests.support.servers import free_port, listening, serving
from tests.support.tasks import AppendSlowly, Locate, Refuse, Squares, WarnAndWait, Write

pytestmark = pytest.mark.slow
MEMORY = 256 << 20


@pytest.fixture(scope="module")
def cluster(head):
    head.cpu_nodes = {grow(head).node_id for _ in range(2)}
    grow(head, gpus=1)
    return head


@pytest.fixture
def pool(cluster, tmp_path):
    with RayExecutor(Setup({"target": open_store(tmp_path)}, MEMORY)) as executor:
        yield executor


def test_movers_spread_over_cpu_nodes(cluster, pool):
    assert pool.workers == 2
    supervisors = list(pool.on_every_node(Locate()).values())
    assert {place["node"] for place in supervisors} == cluster.cpu_nodes
    assert not any(place["resources"] or place["torch"] for place in supervisors)
    movers = {}
    next(None for _, at in pool.run([Locate(0.05)] * 10_000) if movers.update({at["node"]: at}) or len(movers) == 2)
    assert all(place["resources"] == {"CPU": 1, "memory": MEMORY} and not place["torch"] for place in movers.values())
    with pytest.raises(InputError) as refusal:
        list(pool.run([Refuse()]))
    assert (type(refusal.value), str(refusal.value)) == (InputError, "Not on this node.")


def test_dead_movers_are_replaced_but_not_for_ever(pool, tmp_path, monkeypatch, capfd, lines):
    results = sorted(pool.run([Write(str(n), kills=2 * (n == 3)) for n in range(12)]))
    assert results == [(n, str(n)) for n in range(12)]
    assert len(list((tmp_path / "died").iterdir())) >= 2
    monkeypatch.setattr("reshard_actors.pool.MAX_DEATHS", 2)
    with pytest.raises(StorageError, match="2 movers died on the same unit"):
        list(pool.run([Write("poison", kills=9)]))
    pool.close()
    assert capfd.readouterr() == ("", "")
    said = [line for line in lines if " s so far" not in line]  # on a busy machine movers are slow to start
    assert said
    assert all(re.match(r"Lost \d movers? on .* \(node \w{8}\); .* Ray says: ", line) for line in said), said


def test_a_node_gets_a_series_once_and_sums_its_results(pool, monkeypatch):
    orders, real = [], RayExecutor._order
    monkeypatch.setattr(RayExecutor, "_order", lambda *arguments: orders.append(real(*arguments)) or orders[-1])
    (backlog := Backlog()).add(Squares(), range(20_000))
    totals = list(pool.work(backlog))
    assert sum(total for _, _, total in totals) == sum(n * n for n in range(20_000))
    assert sorted(n for _, numbers, _ in totals for n in numbers) == list(range(20_000))
    assert sum(order.series is not None for order in orders) <= 2
    assert {len(order.ranges) for order in orders} == {1}
    assert len(orders) + len(totals) < 2000


def test_the_drivers_calls_do_not_grow_with_the_movers(cluster, monkeypatch):
    made, real = [], ray.actor.ActorClass._remote
    monkeypatch.setattr(ray.actor.ActorClass, "_remote", lambda *a, **k: made.append(a[0]) or real(*a, **k))
    with RayExecutor(Setup({}, MEMORY), 6) as pool:
        pids = set()
        next(None for _, at in pool.run([Locate(0.05)] * 10_000) if pids.add(at["pid"]) or len(pids) == 6)
        assert len(made) == 2
        assert sum(call.answer.name != "NOTHING" for call in pool._fleet._calls.values()) == 2


def test_the_units_of_a_dead_supervisor_go_on_elsewhere(pool):
    supervisors, seen = [place["pid"] for place in pool.on_every_node(Locate()).values()], []
    for position, _ in pool.run([Locate(0.02)] * 100):
        seen.append(position)
        while supervisors:
            os.kill(supervisors.pop(), signal.SIGKILL)
    assert sorted(seen) == list(range(100))


def test_a_death_inside_a_bundle_loses_nothing(pool):
    results = sorted(pool.run([Write(str(n), kills=n == 3) for n in range(100)]))
    assert results == [(n, str(n)) for n in range(100)]


def test_a_node_that_joins_gets_work_once_it_passes_the_checks(cluster, pool, lines):
    def until_seen(node):
        return any(place["node"] == node.node_id for _, place in pool.run([Locate(0.05)] * 10_000))

    joined = grow(cluster, cpus=2)
    assert until_seen(joined)
    pids = set()
    next(None for _, place in pool.run([Locate(0.05)] * 10_000) if pids.add(place["pid"]) or len(pids) == 4)
    cluster.remove_node(joined, allow_graceful=False)
    next(None for _ in pool.run([Locate(0.05)] * 10_000) if pool.workers == 2 and "Lost" in "".join(lines))
    name = f"{socket.gethostname()} (node {joined.node_id[:8]})"
    assert [line for line in lines if name in line] == [
        f"{name} has joined, with 2 CPUs.",
        f"Lost {name}, with 2 movers; their units go to other movers.",
    ]
    pool.on_every_node(Refuse(tuple(cluster.cpu_nodes)))
    joined = grow(cluster)
    with pytest.raises(InputError, match="Not on this node"):
        until_seen(joined)
    cluster.remove_node(joined)


def test_a_burst_of_warnings_is_one_line_while_the_units_are_still_stuck(pool, tmp_path, lines, monkeypatch):
    """The tasks return only when the driver has logged."""

    def release(record):
        (tmp_path / "heard").touch()
        return True

    monkeypatch.setattr(logging.getLogger("reshard"), "filters", [release])
    pool.on_every_node(Locate())
    lines.clear()
    (tmp_path / "heard").unlink(missing_ok=True)
    assert dict(pool.run([WarnAndWait(tmp_path / "heard")] * 2)) == {0: True, 1: True}
    pool.close()
    [line] = lines
    assert re.fullmatch(r"On .* \(node \w{8}\)( \(2 movers in all\))?: Retry 0 of \d+\.", line)


def test_a_cpu_that_another_job_holds_is_not_asked_for_until_it_is_free(cluster):
    other = ray.util.placement_group([{"CPU": 1}], bundle_label_selector=[{"ray.io/node-id": min(cluster.cpu_nodes)}])
    assert other.wait(60)
    while ray.available_resources().get("CPU") != 2:
        time.sleep(0.05)
    with RayExecutor(Setup({}, MEMORY)) as pool:
        assert pool.workers == 1
        list(pool.run([Locate()]))  # or the first mover might take the CPU that is freed next
        ray.util.remove_placement_group(other)
        assert any(at["node"] == min(cluster.cpu_nodes) for _, at in pool.run([Locate(0.05)] * 10_000))
        assert pool.workers == 2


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


def test_one_pool_exports_every_iteration(cluster, tmp_path, monkeypatch):
    pools, real = [], RayExecutor.__init__
    monkeypatch.setattr(RayExecutor, "__init__", lambda self, *given: pools.append(self) or real(self, *given))
    for step in (1, 2, 3):
        plain_model.save(tmp_path / f"run/checkpoint-{step}", ffn=128 * step, layers=1)
    result = reshard.convert(tmp_path / "run", tmp_path / "out-{iteration}", "megatron", iteration="all")
    assert len(pools) == 1 and [(one["executor"], one["status"]) for one in result.iterations] == [("ray", "done")] * 3
    for step in (1, 2, 3):
        assert reshard.verify(tmp_path / f"run/checkpoint-{step}", tmp_path / f"out-{step}", executor="local").ok


def test_it_converts_through_ray_client(cluster, tmp_path):
    port, model = free_port(), plain_model.save(tmp_path / "model", ffn=256, layers=1)
    server = [sys.executable, "-m", "ray.util.client.server", "--mode=legacy", "--host=127.0.0.1", f"--port={port}"]
    command = [sys.executable, "-m", "reshard", "convert", model, tmp_path / "out", "--to", "megatron"]
    with serving([*server, f"--address={cluster.address}"], lambda: listening(port)):
        client = os.environ | {"RAY_ADDRESS": f"ray://127.0.0.1:{port}"}
        done = subprocess.run(command, env=client, capture_output=True, text=True)
    assert "ray executor, 2 workers" in done.stdout, done.stderr


def test_a_cluster_that_stays_busy_is_explained(cluster, monkeypatch):
    monkeypatch.setenv("RESHARD_WAIT_SECONDS", "1")
    others = ray.util.placement_group([{"CPU": 1}] * 3)
    assert others.wait(60)
    with RayExecutor(Setup({}, MEMORY)) as pool, pytest.raises(StorageError, match="the cluster has 0 CPUs"):
        list(pool.run([Locate()]))
    ray.util.remove_placement_group(others)
