"""The soak's runs on Ray: a process or a node goes, or a node comes, at the boundary of each stage of a job."""

import contextlib
import itertools
import random
import shutil
import sys
import traceback
from collections import Counter
from pathlib import Path
from unittest import mock

import psutil
from reshard_actors.cluster import connect
from reshard_actors.fleet import Fleet
from reshard_actors.pool import RayExecutor

import reshard
from reshard.progress import Progress
from tests.support import plain_model, trials
from tests.support.ray_cluster import grow, ray_cluster

STEPS = (1, 2)  # of the run, all of which one pool of movers converts
EVENTS = ("lost mover", "lost supervisor", "lost node", "new node")
# Between them they have every stage: copies are compared, tensors measured, zips closed, parts joined and read back.
JOBS = {
    "bucket": {"to": "megatron-legacy", "tp": 1},
    "disk": {"to": "hf", "dtype": "nvfp4", "loader": "vllm"},
}


@contextlib.contextmanager
def at_boundaries(reached):
    """Call this with the name of each boundary that a job comes to."""

    def before(owner, method, name_of):
        real = getattr(owner, method)

        def announced(self, *arguments):
            if name := name_of(self, *arguments):
                reached(name)
            return real(self, *arguments)

        return mock.patch.object(owner, method, announced)

    def first_order(pool, load, series, numbers):
        kind = type(series.task(numbers[0])).__name__
        return series not in pool._keys and f"the first {kind} of a {type(series).__name__}"

    with (
        before(Fleet, "require", lambda fleet, check: f"the check {type(check).__name__}"),
        before(Progress, "start", lambda progress, label, total: f"the start of {label}"),
        before(RayExecutor, "_order", first_order),
        before(Progress, "end", lambda progress: progress._label and f"the end of {progress._label}"),
        before(Fleet, "use", lambda fleet, setup: "the next iteration"),
        before(Fleet, "close", lambda fleet: "closing"),
    ):
        yield


class Nodes:
    """Two nodes of one CPU, and what can befall them."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._nodes = [grow(cluster), grow(cluster)]

    def befall(self, event, chance):
        """Whether it happened. There is no actor to lose before the first has started."""
        if event == "lost node":
            self._remove(chance.choice(self._nodes))
        if event.endswith("node"):
            self._nodes.append(grow(self._cluster, wait=False))
            return True
        actors = _actors("Mover" if event == "lost mover" else "Supervisor")
        if actors:
            with contextlib.suppress(psutil.NoSuchProcess):
                chance.choice(actors).kill()
        return bool(actors)

    def back_to_two(self):
        while len(self._nodes) > 2:
            self._remove(self._nodes[0])

    def _remove(self, node):
        self._nodes.remove(node)
        self._cluster.remove_node(node, allow_graceful=False)


def _actors(kind):
    """Those of this process's own cluster."""
    actors = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()).startswith(f"ray::{kind}"):
                actors.append(process)
    return actors


class Job:
    """One of JOBS. It is run on threads first, for the bytes that it must always give."""

    def __init__(self, name, run, bucket):
        self.name = name
        self._run = run
        self._bucket = bucket
        self._reference = self._convert("local")

    def fault(self, reached):
        """Run it on Ray. Returns what went wrong, if anything did."""
        try:
            with at_boundaries(reached):
                written = self._convert("ray")
        except Exception:
            traceback.print_exc()
            return "FAULT: job failed"
        if written != self._reference:
            return "FAULT: wrong bytes"
        return "FAULT: open upload" if self._bucket.open_uploads() else None

    def _convert(self, executor):
        """The digest of each file of each iteration."""
        folder = self._run.parent / "out"
        shutil.rmtree(folder, ignore_errors=True)
        self._bucket.empty("out")
        options = JOBS[self.name] | {"iteration": "all", "executor": executor, "memory_per_worker": "128MiB"}
        if self.name == "disk":
            reshard.convert(self._run, folder / "{iteration}", **options)
            return trials.digests(folder)
        reshard.convert(self._run, f"{self._bucket.url}/out/{{iteration}}", dst_options=self._bucket.options, **options)
        return trials.digests((self._bucket, "out"))


def training_run(folder):
    """Rank files at TP 2, which hold copies of the norms."""
    run = Path(folder, "run")
    reshard.convert(plain_model.save(Path(folder, "hf"), ffn=3072), run, "megatron-legacy", tp=2, executor="local")
    for step in STEPS[1:]:
        shutil.copytree(run / "iter_0000001", run / f"iter_{step:07}")
    (run / "latest_checkpointed_iteration.txt").write_text(str(STEPS[-1]))
    return run


def trials_on_ray(folder, bucket, seed, most=None):
    """The name and the counts of each run. Every event meets every boundary, unless `most` runs come first."""
    chance = random.Random(seed)
    run = training_run(folder)
    jobs = [Job(name, run, bucket) for name in JOBS]
    with ray_cluster() as cluster, connect():
        nodes = Nodes(cluster)
        jobs_at = {}  # by boundary, the jobs that come to it
        for job in jobs:
            boundaries = []
            assert not job.fault(boundaries.append)
            for boundary in dict.fromkeys(boundaries):
                jobs_at.setdefault(boundary, []).append(job)
        print(f"boundaries: {', '.join(jobs_at)}", file=sys.stderr)
        cases = list(itertools.product(jobs_at, EVENTS))
        chance.shuffle(cases)
        for boundary, event in cases[:most]:
            job = chance.choice(jobs_at[boundary])
            yield f"{event} at {boundary}, to a {job.name}", _trial(job, boundary, event, nodes, chance)


def _trial(job, boundary, event, nodes, chance):
    counts = Counter({"runs on ray": 1})

    def reached(name):
        if name == boundary and counts[event] < len(STEPS):  # a unit that has been on five dead movers fails the job
            counts[event] += nodes.befall(event, chance)

    if fault := job.fault(reached):
        counts[fault] += 1
    nodes.back_to_two()
    return counts
