"""What DeepSeek-V3 costs the driver: real Ray nodes, and movers that return at once.

One machine cannot hold thousands of actors. So a node runs one, and the driver is told that it has many.
"""

import functools
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import ray

import reshard
from benchmarks import synthetic
from benchmarks.harness import Bench, timed
from tests.support.presets import PRESETS
from tests.support.ray_cluster import grow, ray_cluster

NODES = 2
LAYOUT = {"pp": 16, "ep": 64, "first_stage_layers": 3, "last_stage_layers": 2}
VARIABLE = "RESHARD_BENCH_MOVERS"
# Each of Ray's workers runs this first.
HOOK = f"""
import os
from reshard.run.mover import move
from reshard_actors import supervisor

def at_once(task, worker):
    digests = dict.fromkeys(task.unit.ops, 1 << 63) if task.take_digests else {{}}
    return move.Receipt([], [], digests, {{}}, 1, task.unit.write_bytes, 2)

move.MoveTask.run = at_once
each = int(os.environ["{VARIABLE}"]) // {NODES}
supervisor.NodeReport.__getstate__ = lambda report: vars(report) | dict(started=report.started * each)
"""


def drive(source: str, target: str) -> None:
    movers = int(os.environ[VARIABLE])
    calls = []
    hook = HOOK
    workers = {"worker_process_setup_hook": lambda: exec(hook, {}), "env_vars": {VARIABLE: str(movers)}}
    ray.init(runtime_env=workers, log_to_driver=False, logging_level="ERROR")

    def counted(*arguments: Any, real: Any = ray.actor.ActorHandle._actor_method_call, **named: Any) -> Any:
        calls.append(None)
        return real(*arguments, **named)

    with mock.patch.object(ray.actor.ActorHandle, "_actor_method_call", counted):
        before = time.process_time()
        result = reshard.convert(source, target, "megatron", verify="none", executor="ray", workers=NODES, **LAYOUT)
        used = {"driver_cpu": time.process_time() - before, "calls": len(calls)}
    print(
        json.dumps(result.to_dict() | used | {"driver_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024})
    )


def run(bench: Bench) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as holes, ray_cluster() as cluster:
        source = synthetic.save(Path(holes, "source"), PRESETS["deepseek-v3"], sparse=True)
        out = Path(holes, "out")
        command = [sys.executable, "-m", "benchmarks.sections.driver", source, out]
        for _ in range(NODES):
            grow(cluster)
        jobs = {movers: functools.partial(timed, command, out, **{VARIABLE: movers}) for movers in ("64", "4096")}
        bench.interleave(jobs, rounds=1)
    for movers in jobs:
        printed = bench.runs[movers][0]["printed"]
        for key, what in (("driver_cpu", "CPU-seconds"), ("calls", "Ray calls"), ("driver_mib", "MiB")):
            bench.figure(f"DeepSeek-V3's driver with {movers} movers, {what}", printed[key])


if __name__ == "__main__":
    drive(*sys.argv[1:])
