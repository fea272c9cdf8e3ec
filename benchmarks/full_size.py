"""The real pipeline on Ray at 235B and 671B, from sparse files to a sink that counts and discards. One run each."""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import synthetic
from benchmarks.harness import Bench, timed
from reshard.storage.local import LocalStore
from tests.support.presets import PRESETS

LAYOUTS = {
    "qwen3-235b": {"tp": 4, "pp": 2, "ep": 16, "etp": 1},
    "deepseek-v3": {"pp": 16, "ep": 64, "first_stage_layers": 3, "last_stage_layers": 2},
}


class Discard(LocalStore):
    """Leaves a hole of the right size for each object of weights, and notes what the process has used so far."""

    def put(self, path: str, data: bytes | memoryview) -> None:
        if not path.endswith("_0.distcp"):
            super().put(path, data)
            return
        os.makedirs(os.path.dirname(self.name(path)), exist_ok=True)
        with open(self.name(path), "wb") as file:
            file.truncate(len(data))
        with open(f"{self.url}.movers", "a") as notes:
            notes.write(f"{os.getpid()} {time.process_time()} {peak_mib()}\n")


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def call_seconds(source: str, calls: int = 5000) -> float:
    """The driver's CPU time for a call that carries next to nothing. A large cluster makes more of them."""
    from reshard_actors.pool import RayExecutor

    from reshard.run.access import SeeSource
    from reshard.run.mover.worker import Setup

    store = LocalStore(source)
    task = SeeSource("source", "config.json", store.files()["config.json"].version)
    with RayExecutor(Setup({"source": store}, 512 << 20)) as pool:
        pool.on_every_node(task)
        before = time.process_time()
        list(pool.run(task for _ in range(calls)))
        return (time.process_time() - before) / calls


def drive(name: str, source: str, target: str) -> None:
    """The driver. Its CPU time is the serial share: indexing, planning, dispatching and publishing."""
    from unittest import mock

    from reshard_actors.cluster import connect

    import reshard
    from benchmarks import full_size  # so that the movers can import Discard by name
    from reshard.api import convert
    from reshard.run.dispatch import Transfer

    def move(*arguments: Any, real: Any = Transfer.run) -> Any:
        started = time.process_time()
        try:
            return real(*arguments)
        finally:
            driver["dispatch_cpu"] = time.process_time() - started

    def store_at(location: str, options: object, side: str) -> LocalStore:
        return full_size.Discard(location)

    driver: dict[str, float] = {}
    with connect(), mock.patch.object(convert, "store_at", store_at), mock.patch.object(Transfer, "run", move):
        before = time.process_time()
        result = reshard.convert(
            source, target, "megatron", verify="none", executor="ray", progress=True, **LAYOUTS[name]
        )
        driver |= {"driver_cpu": time.process_time() - before, "driver_mib": peak_mib()}
        driver["call_cpu"] = call_seconds(source)
    notes = [line.split() for line in Path(f"{target}.movers").read_text().splitlines()]
    movers = {pid: (float(cpu), float(peak)) for pid, cpu, peak in notes}.values()
    used = {
        "mover_cpu": sum(cpu for cpu, _ in movers),
        "mover_mib": max(peak for _, peak in movers),
        "units": len(notes),
    }
    print(json.dumps(result.to_dict() | driver | used))


def run(bench: Bench) -> None:
    # A hole in tmpfs is read without filling the page cache, which would cost more than the conversion.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as holes:
        measure(bench, Path(holes))


def measure(bench: Bench, holes: Path) -> None:
    for name in LAYOUTS:
        source, target = synthetic.save(holes / name, PRESETS[name], sparse=True), bench.scratch / f"{name}-out"
        there = [sys.executable, "-m", "benchmarks.full_size", name, source, target]
        back = [sys.executable, "-m", "reshard", "plan", target, "--to", "hf", "--json"]
        bench.interleave({name: lambda c=there: timed(c), f"{name}, plan back": lambda c=back: timed(c)}, rounds=1)
        found = bench.runs[name][0]["printed"]
        bench.figure(f"{name}, driver's serial share, CPU-seconds", found["driver_cpu"], at_most=20)
        bench.figure(f"{name}, driver's peak, MiB", found["driver_mib"], at_most=2048)
        bench.figure(f"{name}, mover's peak, MiB", found["mover_mib"], at_most=512)
        each = 1000 / found["units"]
        bench.figure(f"{name}, driver's milliseconds a unit, dispatching", each * found["dispatch_cpu"])
        bench.figure(f"{name}, the same for all else", each * (found["driver_cpu"] - found["dispatch_cpu"]))
        bench.figure(f"{name}, driver's milliseconds a call", 1000 * found["call_cpu"])
        way_back = bench.runs[f"{name}, plan back"][0]["printed"]
        size = way_back["read_bytes"] / way_back["read_requests"] / 2**20
        bench.figure(f"{name}, MiB a read request on the way back", size, at_least=4)
        bench.figure(f"{name}, GB written a mover CPU-second", found["write_bytes"] / 1e9 / found["mover_cpu"])


if __name__ == "__main__":
    drive(*sys.argv[1:])
