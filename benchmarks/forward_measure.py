"""Time a command with all of its processes. A forward check kills its ranks, which the usual accounts then miss.

Usage: python -m benchmarks.forward_measure COMMAND...     prints the figures as JSON, with the command's own
"""

import contextlib
import ctypes
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import RESHARD, ROOT, Run

PR_SET_CHILD_SUBREAPER = 36
SAMPLE_SECONDS = 0.25


def measured(command: Sequence[object], **environment: str) -> Run:
    """`wall`, `cpu`, `peak_mib` summed over all processes, and the JSON that the command `printed`."""
    words = [sys.executable, "-m", "benchmarks.forward_measure", *map(str, command)]
    return dict(json.loads(subprocess.check_output(words, cwd=ROOT, env=os.environ | environment)))


def forward_check(a: object, b: object, *flags: object) -> list[object]:
    return [*RESHARD, "verify", a, b, "--level", "forward", "--executor", "local", "--json", *flags]


def show(run: Run) -> None:
    forward = run["printed"]["forward"]
    verdict = "passed" if forward["ok"] else "FAILED"
    print(f"{verdict} in {run['wall']:.0f} s, {run['cpu']:.0f} CPU-s, and {run['peak_mib'] / 1024:.2f} GiB at most")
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


def _main(command: list[str]) -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans become this process's children
    peak = 0
    with tempfile.TemporaryFile() as out:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=out)
        while process.returncode is None:
            peak = max(peak, _tree_bytes(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SAMPLE_SECONDS)
        wall = time.perf_counter() - started
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        out.seek(0)
        printed = json.loads(out.read() or "{}")
    if process.returncode > 1:
        sys.exit(process.returncode)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = usage.ru_utime + usage.ru_stime
    print(json.dumps({"wall": round(wall, 3), "cpu": round(cpu, 3), "peak_mib": peak >> 20, "printed": printed}))


if __name__ == "__main__":
    _main(sys.argv[1:])
