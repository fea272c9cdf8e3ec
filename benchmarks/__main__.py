"""The benchmark suite. `make bench` installs what it needs; docs/benchmarks.md has the figures and the method."""

import argparse
import importlib
import json
import os
import platform
import shutil
import tempfile
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.harness import Bench

SECTIONS = (
    "startup",
    "kernels",
    "disk",
    "executors",
    "values",
    "trainers",
    "many_ranks",
    "tenfold",
    "clients",
    "buckets",
    "nodes",
    "forward",
    "against_peers",
    "large_plans",
    "driver",
    "full_size",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("out/bench"), help="for results.json, chart.svg and scratch")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / "results.json"
    for name in options.sections or SECTIONS:
        scratch = Path(tempfile.mkdtemp(dir=options.out)).resolve()
        bench = Bench(scratch, options.rounds)
        try:
            importlib.import_module(f"benchmarks.{name}").run(bench)
        finally:
            shutil.rmtree(scratch)
        results = json.loads(path.read_text()) if path.exists() else {}
        machine = {"cpus": os.cpu_count(), "python": platform.python_version(), "machine": platform.machine()}
        results[name] = {"machine": machine, "rounds": options.rounds, "figures": bench.figures, "runs": bench.runs}
        path.write_text(json.dumps(results, indent=1) + "\n")
        (options.out / "chart.svg").write_text(chart([f for part in results.values() for f in part["figures"]]))


main()
