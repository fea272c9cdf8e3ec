"""The real pipeline on Ray on DeepSeek-V3, from sparse files to a sink that counts and discards. One run."""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import synthetic
from benchmarks.harness import RESHARD, Bench, timed
from reshard.storage.local import LocalStore
from tests.support.presets import PRESETS

LAYOUT = {"pp": 16, "ep": 64, "first_stage_layers": 3, "last_stage_layers": 2}


class Discard(LocalStore):
    """Leaves a hole of the right size for each part of the weights, and notes what the process has used so far."""

    def put(self, path: str, data: bytes | memoryview) -> None:
        if not path.endswith("_0.distcp"):
            super().put(path, data)
            return
        os.makedirs(os.path.dirname(self.name(path)), exist_ok=True)
        with open(self.name(path), "wb") as file:
            file.truncate(len(data))
        self._note_use()

    def write_part(self, path: str, upload: str, number: int, offset: int, data: memoryview) -> str:
        self._note_use()
        return super().write_part(path, upload, number, offset, data[:0])

    def _note_use(self) -> None:
        with open(f"{self.url}.movers", "a") as notes:
            notes.write(f"{os.getpid()} {time.process_time()} {peak_mib()}\n")


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def drive(source: str, target: str) -> None:
    from unittest import mock

    import reshard
    from benchmarks.sections import full_size  # so that the movers can import Discard by name
    from reshard.api import convert

    with mock.patch.object(convert, "target_at", lambda location, *_: full_size.Discard(location)):
        result = reshard.convert(source, target, "megatron", verify="none", executor="ray", progress=True, **LAYOUT)
    driver = {"driver_mib": peak_mib()}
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
    source = synthetic.save(holes / "source", PRESETS["deepseek-v3"], sparse=True)
    target = holes / "out"
    there = [sys.executable, "-m", "benchmarks.sections.full_size", source, target]
    back = [*RESHARD, "plan", target, "--to", "hf", "--json"]
    bench.interleave({"there": lambda: timed(there), "plan back": lambda: timed(back)}, rounds=1)
    found, way_back = (bench.runs[name][0]["printed"] for name in ("there", "plan back"))
    bench.figure("DeepSeek-V3, driver's peak, MiB", found["driver_mib"], at_most=2048)
    bench.figure("DeepSeek-V3, mover's peak, MiB", found["mover_mib"], at_most=512)
    size = way_back["read_bytes"] / way_back["read_requests"] / 2**20
    bench.figure("DeepSeek-V3, MiB a read request on the way back", size, at_least=4)
    bench.figure("DeepSeek-V3, GB written a mover CPU-second", found["write_bytes"] / 1e9 / found["mover_cpu"])


if __name__ == "__main__":
    drive(*sys.argv[1:])
