"""Commands that Ray delivers out of order, and processes that come or go between two series or two jobs."""

import os
import signal
import traceback

import pytest
import ray
from reshard_actors.fleet import Fleet
from reshard_actors.pool import RayExecutor

import reshard
from reshard.run import access
from reshard.run.executor import Backlog, Listed
from reshard.run.mover.worker import Setup
from reshard.storage import open_store
from tests.support import plain_model
from tests.support.late_supervisor import delivering_late
from tests.support.ray_cluster import grow
from tests.support.tasks import Announced, Bug, BugInSeries, BugInUnpacking, Locate, Square, Squares, WaitFor, Write

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(head):
    grow(head)
    return head


def setup(folder):
    return Setup({"target": open_store(folder)}, 256 << 20)


def worked(pool, series):
    backlog = Backlog()
    backlog.add(series, [0])
    return list(pool.work(backlog))


def pid_of(victim, supervisor):
    actor = supervisor
    if victim == "mover":
        actor = ray.get(supervisor.__ray_call__.remote(lambda self: self._movers[0].actor))
    return ray.get(actor.__ray_call__.remote(lambda self: os.getpid()))


def test_an_order_never_overtakes_the_one_that_brings_its_series(cluster, tmp_path, monkeypatch):
    """As when the read-back's first tasks are handed out, and its next ones a moment later."""
    monkeypatch.setattr("reshard_actors.fleet._RemoteSupervisor", delivering_late("order with a series"))
    moves = Listed({0: Square(0), 1: WaitFor(tmp_path / "first is done")})
    read_back = Squares()
    backlog = Backlog()
    backlog.add(moves, [0, 1])
    read = 0
    with RayExecutor(setup(tmp_path)) as pool:
        for series, numbers, total in pool.work(backlog):
            if series is moves:
                (tmp_path / "first is done").touch()
                backlog.add(read_back, [number + 2 for number in numbers])
            else:
                read += total
    assert read == 2**2 + 3**2


def test_no_check_or_task_of_a_job_meets_the_stores_of_the_last(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("reshard_actors.fleet._RemoteSupervisor", delivering_late("use"))
    with RayExecutor(setup(tmp_path / "first")) as pool:
        list(pool.run([Write("one")]))
        pool.use(setup(tmp_path / "second"))
        list(pool.run([Write("two")]))
        pool.use(setup(tmp_path / "third"))
        pool.on_every_node(Write("three"))
    written = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")}
    assert written == {"first/one", "second/two", "third/three"}


@pytest.mark.parametrize("newcomer", ["a node", "a supervisor"])
def test_a_newcomer_that_is_late_for_one_jobs_check_does_not_fail_the_next(newcomer, cluster, tmp_path):
    begun, gate = tmp_path / "begun", tmp_path / "gate"
    joined = None
    with RayExecutor(setup(tmp_path / "first")) as pool:
        [supervisor] = pool.on_every_node(Locate()).values()
        with access.probed(open_store(tmp_path / "first")) as check:
            gate.touch()
            pool.on_every_node(Announced(check, begun, gate))
            gate.unlink()
            begun.unlink()
            if newcomer == "a node":
                joined = grow(cluster)
            else:
                os.kill(supervisor["pid"], signal.SIGKILL)
            while not begun.exists():
                pool._wait()
        gate.touch()  # the newcomer looks for a probe that has gone
        pool.use(setup(tmp_path / "second"))
        with access.probed(open_store(tmp_path / "second")) as check:
            assert len(pool.on_every_node(check)) == (2 if joined else 1)
        assert dict(pool.run([Write("two")])) == {0: "two"}
    if joined:
        cluster.remove_node(joined)


@pytest.mark.parametrize(
    ("fail", "frame"),
    [
        (lambda pool: list(pool.run([Bug()])), "in run"),
        (lambda pool: pool.on_every_node(Bug()), "in run"),
        (lambda pool: worked(pool, BugInSeries()), "in task"),
        (lambda pool: worked(pool, BugInUnpacking()), "in unpack"),
    ],
    ids=["in a mover", "in a check", "in making a task", "in an order"],
)
def test_an_unforeseen_error_comes_with_its_remote_traceback(fail, frame, cluster, tmp_path):
    with RayExecutor(setup(tmp_path)) as pool, pytest.raises(KeyError) as raised:
        fail(pool)
    shown = "".join(traceback.format_exception(raised.value))
    assert "support/tasks.py" in shown
    assert f", {frame}\n" in shown


@pytest.mark.parametrize("victim", ["mover", "supervisor"])
def test_a_loss_as_each_series_begins_changes_no_byte(victim, cluster, tmp_path, monkeypatch):
    """By SIGTERM, which must end an actor as surely as SIGKILL."""
    for step in (1, 2):
        plain_model.save(tmp_path / f"run/checkpoint-{step}", ffn=128 * step, layers=1)
    killed = []
    struck = set()  # the series at whose first order a process was ended
    real_send = Fleet.send

    def send(fleet, member, command, argument, *rest):
        keys = {order.key for order in argument} if command == "order" else set()
        if keys - struck:
            struck.update(keys)
            killed.append(pid_of(victim, member.actor))
            os.kill(killed[-1], signal.SIGTERM)
        real_send(fleet, member, command, argument, *rest)

    monkeypatch.setattr(Fleet, "send", send)
    result = reshard.convert(tmp_path / "run", tmp_path / "out-{iteration}", "megatron-legacy", iteration="all")
    assert [one["status"] for one in result.iterations] == ["done", "done"]
    assert len(killed) >= 4
    for step in (1, 2):
        assert reshard.verify(tmp_path / f"run/checkpoint-{step}", tmp_path / f"out-{step}", executor="local").ok
