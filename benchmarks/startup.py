"""How long the commands that move nothing take."""

import sys

from benchmarks.harness import Bench, granite, timed


def run(bench: Bench) -> None:
    reshard, model = [sys.executable, "-m", "reshard"], granite()
    bench.interleave(
        {"help": lambda: timed([*reshard, "--help"]), "inspect": lambda: timed([*reshard, "inspect", model])}
    )
    bench.figure("--help, seconds", bench.median("help"), at_most=0.3)
    bench.figure("inspect Granite, seconds", bench.median("inspect"), at_most=0.5)
