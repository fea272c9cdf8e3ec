"""Conversions as Ray jobs, on a head and three worker nodes."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import yaml
from ray.job_submission import JobStatus, JobSubmissionClient

import reshard
from reshard.errors import InputError
from tests.support import plain_model
from tests.support.offline import ROOT
from tests.support.ray_cluster import grow, ray_cluster
from tests.support.servers import free_port
from tests.support.trials import digests, settings

pytestmark = pytest.mark.slow
FLAGS = ["--to", "megatron-legacy", "--tp", "2", "--memory-per-worker", "128MiB"]


@pytest.fixture(scope="module")
def cluster():
    port = free_port()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        with ray_cluster(dashboard_port=port) as running:
            running.movers = [grow(running) for _ in range(3)]
            running.url = f"http://127.0.0.1:{port}"
            patch.setenv("RAY_API_SERVER_ADDRESS", running.url)
            running.jobs = JobSubmissionClient(running.url)
            yield running


def submit(cluster, name, *command, flags=()):
    ray = ["ray", "job", "submit", "--address", cluster.url, "--submission-id", name, "--no-wait", *flags]
    subprocess.run([*ray, "--", *map(str, command)], check=True, capture_output=True)


def wait(cluster, name, until=lambda: False):
    deadline = time.monotonic() + 300
    while not until() and not cluster.jobs.get_job_status(name).is_terminal():
        assert time.monotonic() < deadline, cluster.jobs.get_job_logs(name)
        time.sleep(0.1)
    return cluster.jobs.get_job_info(name), cluster.jobs.get_job_logs(name)


def hold(proxy, when):
    """Make matching requests wait for the event. Also returns the list of those that have come."""
    gate, held = threading.Event(), []
    proxy.rule = lambda request: (held.append(request) or gate) if when(request) else None
    return gate, held


@pytest.mark.skipif(not os.path.exists("/proc/self/cwd"), reason="needs a path that differs between processes")
@pytest.mark.parametrize("side", ["source", "target"])
def test_a_path_that_nodes_do_not_share_is_refused_before_any_work(side, cluster, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "source").symlink_to(model)
    paths = {"source": model, "target": tmp_path / "target", side: f"/proc/self/cwd/{side}"}
    with pytest.raises(InputError, match=f"The {side} /proc/self/cwd/{side} is not shared"):
        reshard.convert(*paths.values(), **settings("hf", executor="ray"))
    assert digests(tmp_path / "target") == {}


def test_a_refusal_reaches_the_jobs_status_and_log(cluster, model, tmp_path):
    submit(cluster, "refused", "reshard", "convert", model, tmp_path, "--to", "megatron", "--tp", "3")
    job, log = wait(cluster, "refused")
    assert (job.status, job.driver_exit_code) == (JobStatus.FAILED, 2)
    assert "error:" in log


def test_a_checkout_runs_stops_and_is_continued_by_the_local_executor(
    cluster, model, references, bucket, proxy, tmp_path
):
    checkout = tmp_path / "checkout"
    for package in ("reshard", "actors"):
        shutil.copytree(ROOT / package, checkout / package, ignore=shutil.ignore_patterns("__pycache__"))
    with (checkout / "actors/reshard_actors/mover.py").open("a") as mover:  # shows which copy the movers ran
        mover.write(f"\nopen({str(tmp_path / 'importers')!r}, 'a').write('x')\n")
    environment = yaml.safe_load((ROOT / "deploy/runtime-env.yaml").read_text())
    del environment["pip"]  # there is no package index here
    flags = ["--working-dir", str(checkout), "--runtime-env-json", json.dumps(environment)]
    command = ["python", "-m", "reshard", "convert", model, f"{bucket.url}/out", *FLAGS]
    gate, held = hold(proxy, lambda request: request.query.get("partNumber") == ["3"])
    submit(cluster, "stopped", *command, "--dst-option", f"endpoint_url={proxy.options['endpoint_url']}", flags=flags)
    wait(cluster, "stopped", until=lambda: held)
    cluster.jobs.stop_job("stopped")
    job, log = wait(cluster, "stopped")
    gate.set()
    assert job.status == JobStatus.STOPPED, log
    assert len((tmp_path / "importers").read_text()) > 1
    result = reshard.convert(model, f"{bucket.url}/out", **settings("megatron-legacy", dst_options=bucket.options))
    assert result.resumed_bytes > 20e6
    assert digests((bucket, "out")) == references["megatron-legacy"]


def test_a_job_that_loses_a_node_gives_the_bytes_of_an_undisturbed_run(cluster, bucket, proxy, tmp_path):
    source = bucket.upload(plain_model.save(tmp_path / "model", layers=20), "in")
    reshard.convert(source, tmp_path / "calm", **settings("megatron-legacy", src_options=bucket.options))
    gate, held = hold(proxy, lambda request: "partNumber" in request.query)
    endpoint = f"endpoint_url={proxy.options['endpoint_url']}"
    command = ["reshard", "convert", source, f"{bucket.url}/out", *FLAGS, "--src-option", endpoint]
    submit(cluster, "survivor", *command, "--dst-option", endpoint)
    # Two movers can hold only four units, so the fifth shows that every node has work.
    wait(cluster, "survivor", until=lambda: len({request.query["partNumber"][0] for request in held}) >= 5)
    cluster.remove_node(removed := cluster.movers.pop(), allow_graceful=False)
    gate.set()
    job, log = wait(cluster, "survivor")
    assert (job.status, job.driver_exit_code) == (JobStatus.SUCCEEDED, 0), log
    [lost] = [line for line in log.splitlines() if "Lost " in line]
    assert f"(node {removed.node_id[:8]})" in lost
    assert "Converting: " in log
    assert (digests((bucket, "out")), bucket.open_uploads()) == (digests(tmp_path / "calm"), [])
