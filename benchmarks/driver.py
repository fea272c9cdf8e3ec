"""What DeepSeek-V3 costs the driver, beside the release: real Ray nodes, and movers that return at once.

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

NODES = 2
LAYOUT = {"pp": 16, "ep": 64, "first_stage_layers": 3, "last_stage_layers": 2}
VARIABLE, RELEASED = "RESHARD_BENCH_MOVERS", "RESHARD_BENCH_RELEASED"
# Each of Ray's workers runs this first.
HOOK = f"""
import importlib, os
move = importlib.import_module("reshard.run.move" if os.environ.get("{RELEASED}") else "reshard.run.mover.move")

def at_once(task, worker):
    digests = dict.fromkeys(task.unit.ops, 1 << 63) if task.take_digests else {{}}
    return move.Receipt([], [], digests, {{}}, 1, task.unit.write_bytes, 2)

move.MoveTask.run = at_once
if not os.environ.get("{RELEASED}"):
    from reshard_actors import supervisor
    each = int(os.environ["{VARIABLE}"]) // {NODES}
    supervisor.Report.__getstate__ = lambda report: vars(report) | dict(started=report.started * each)
"""


def drive(source: str, target: str) -> None:
    """This runs on the release too, so it uses only what both have."""
    import ray

    import reshard

    movers, calls = int(os.environ[VARIABLE]), []
    if os.environ.get(RELEASED):
        from actors import pool

        pool.bundle_size = lambda left, total, _, real=pool.bundle_size: real(left, total, movers)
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


def run(bench: Any) -> None:
    from benchmarks import synthetic
    from benchmarks.harness import timed
    from benchmarks.released import FOLDER
    from tests.support.presets import PRESETS
    from tests.support.ray_cluster import grow, ray_cluster

    with tempfile.TemporaryDirectory(dir="/dev/shm") as holes:
        source, out = synthetic.save(Path(holes, "source"), PRESETS["deepseek-v3"], sparse=True), Path(holes, "out")
        command = [sys.executable, "-P", __file__, source, out]
        for name in ("", ", released"):
            with (
                mock.patch.dict(os.environ, {"PYTHONPATH": str(FOLDER), RELEASED: "1"} if name else {}),
                ray_cluster() as cluster,
            ):
                for _ in range(NODES):
                    grow(cluster)
                jobs = {f"{n}{name}": functools.partial(timed, command, out, **{VARIABLE: str(n)}) for n in (64, 4096)}
                bench.interleave(jobs, rounds=1)
    for movers in (64, 4096):
        ours, theirs = (bench.runs[f"{movers}{name}"][0]["printed"] for name in ("", ", released"))
        share = ours["driver_cpu"] / theirs["driver_cpu"]
        bench.figure(f"DeepSeek-V3's driver with {movers} movers, share of released's CPU", share, at_most=1 / 3)
        for key in ("driver_cpu", "calls", "driver_mib"):
            print(f"  {key}: {ours[key]:.5g}; released {theirs[key]:.5g}")


if __name__ == "__main__":
    drive(*sys.argv[1:])
