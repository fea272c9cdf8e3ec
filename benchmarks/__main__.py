"""The benchmark suite. `make bench` installs what it needs; docs/benchmarks.md has the figures and the method."""

import argparse
import compileall
import importlib
import json
import multiprocessing
import os
import pkgutil
import platform
import sys
import tempfile
from pathlib import Path

from benchmarks import sections
from benchmarks.chart import chart
from benchmarks.earlier import Earlier
from benchmarks.harness import ROOT, Bench

SECTIONS = [module.name for module in pkgutil.iter_modules(sections.__path__)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--against", metavar="COMMIT", help="also time each reshard command as this commit runs it")
    parser.add_argument("--out", type=Path, default=Path("out/bench"), help="for results.json, chart.svg and scratch")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    return options


def record(out: Path, section: str, bench: Bench) -> None:
    """Put one section's results among those that the folder has, and draw the chart of them all."""
    path = out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    machine = {"cpus": os.cpu_count(), "python": platform.python_version(), "machine": platform.machine()}
    results[section] = {"machine": machine, "rounds": bench.rounds, "figures": bench.figures, "runs": bench.runs}
    path.write_text(json.dumps(results, indent=1) + "\n")
    figures = [figure for result in results.values() for figure in result["figures"]]
    (out / "chart.svg").write_text(chart(figures))


def run_section(section: str, options: argparse.Namespace, earlier: Earlier | None) -> None:
    with tempfile.TemporaryDirectory(dir=options.out) as scratch:
        bench = Bench(Path(scratch).resolve(), options.rounds, earlier)
        importlib.import_module(f"benchmarks.sections.{section}").run(bench)
    record(options.out, section, bench)


def main() -> None:
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    for package in ("reshard", "actors"):
        compileall.compile_dir(ROOT / package, quiet=1)  # or a job's time could include compiling
    earlier = Earlier(options.against, options.out / "commits") if options.against else None
    failed = []
    for section in options.sections or SECTIONS:
        # A job's peak memory starts from its parent's, so what one section imports must not reach the next.
        process = multiprocessing.get_context("fork").Process(target=run_section, args=(section, options, earlier))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(section)
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}")


main()
