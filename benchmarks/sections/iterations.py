"""`--iteration all` on a trainer's run, and on one with ten times the steps."""

import functools
import shutil
from pathlib import Path

from benchmarks.harness import RESHARD, Bench, convert, timed
from tests.support import plain_model

STEPS = (20, 200)
RANKS = 64  # each leaves a file in each step


def save_run(run: Path, model: Path, steps: int) -> None:
    """A run as verl lays it out."""
    for step in range(1, steps + 1):
        actor = Path(shutil.copytree(model, run / f"global_step_{step}" / "actor"))
        for rank in range(RANKS):
            (actor / f"extra_state_world_size_{RANKS}_rank_{rank}.pt").touch()
    (run / "latest_checkpointed_iteration.txt").write_text(str(steps))


def run(bench: Bench) -> None:
    out = bench.scratch / "out"
    model = plain_model.save(bench.scratch / "model", hidden=64, ffn=128, layers=2)
    commands = {}
    for steps in STEPS:
        source = bench.scratch / f"run of {steps}"
        save_run(source, model, steps)
        commands[f"plan {steps}"] = [*RESHARD, "plan", source, "--to", "hf", "--json", "--iteration", "all"]
        commands[f"convert {steps}"] = convert(source, out / "{iteration}", "hf", "--iteration", "all", verify="bytes")
    bench.time_commands(commands, functools.partial(timed, remove=out), rounds=min(bench.rounds, 3))
    few, many = STEPS
    for name in ("plan", "convert"):
        ratio = bench.ratio(f"{name} {many}", f"{name} {few}", "cpu")
        bench.figure(f"{name} of ten times the steps, times the CPU", ratio, at_most=10)
