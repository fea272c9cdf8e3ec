"""Run a forward check, and watch the memory of all of its processes. That slows it, so time it apart."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import RESHARD, Run

SAMPLE_SECONDS = 0.25


def watched(command: Sequence[object], **environment: str) -> Run:
    """`wall`, `peak_mib` summed over all processes, and the JSON that the command `printed`, whatever its verdict."""
    peak = 0
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=log, env=os.environ | environment)
        while process.returncode is None:
            peak = max(peak, _tree_bytes(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SAMPLE_SECONDS)
        if process.returncode not in (0, 1):
            log.seek(0)
            raise RuntimeError(f"{command} failed:\n{log.read().decode()[-3000:]}")
        out.seek(0)
        return {"wall": time.perf_counter() - started, "peak_mib": peak >> 20, "printed": json.load(out)}


def forward_check(a: object, b: object, *flags: object) -> list[object]:
    return [*RESHARD, "verify", a, b, "--level", "forward", "--executor", "local", "--json", *flags]


def show(run: Run) -> None:
    forward = run["printed"]["forward"]
    verdict = "passed" if forward["ok"] else "FAILED"
    print(f"{verdict} in {run['wall']:.0f} s and {run['peak_mib'] / 1024:.2f} GiB at most")
    for line in (*forward["summary"], *(mismatch["message"] for mismatch in forward["mismatches"][:3])):
        print(f"  {line}", flush=True)


def _tree_bytes(pid: int) -> int:
    """The proportional set size of a process and its descendants, which counts a shared page once."""
    total = 0
    with contextlib.suppress(OSError, IndexError):
        total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) << 10
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(_tree_bytes(int(child)) for child in children.read_text().split())
    return total
