"""Plan Qwen3-235B from 512 ranks of verl and of ZeRO 3. The files have their true headers, and holes for weights."""

import sys
import tempfile
from pathlib import Path

from benchmarks.harness import RESHARD, Bench, timed


def run(bench: Bench) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as holes:
        timed([sys.executable, "-m", "benchmarks.trainer_files", "large", holes])
        plan = [*RESHARD, "plan", "--to", "hf", "--dtype", "bf16", "--json"]
        commands = {name: [*plan, Path(holes, name)] for name in ("verl", "zero3")}
        bench.time_commands(commands, rounds=1)
    for name in commands:
        found = bench.runs[name][0]["printed"]
        bench.figure(f"{name}, 512 ranks, the driver's MiB", bench.median(name, "peak_mib"), at_most=1024)
        bench.figure(f"{name}, MiB a request", found["read_bytes"] / found["read_requests"] / 2**20, at_least=4)
        bench.figure(f"{name}, read, times the weights", found["read_bytes"] / found["source_bytes"], at_most=1.05)
