"""Time whole processes, interleaved, and compare them as ratios within a round."""

import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.earlier import Earlier

Run = dict[str, Any]
ROOT = Path(__file__).parents[1]
RESHARD = [sys.executable, "-m", "reshard"]
WHOLE_TREE = [sys.executable, "-m", "benchmarks.whole_tree"]  # before a command that starts ranks
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_LAYOUT = ("--tp", 2, "--pp", 2, "--ep", 2)
NEWEST_MEGATRON = ROOT / ".tools/megatron-newest"  # from scripts/install-oracles. It has muP


def granite() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(GRANITE, "config.json")).parent


def convert(source: object, target: object, to: str, *more: object, verify: str = "none") -> list[object]:
    return [*RESHARD, "convert", source, target, "--to", to, "--verify", verify, "--json", *more]


def timed(command: Sequence[object], remove: Path | None = None, **environment: str) -> Run:
    """One process and the `sync` after it. CPU is of its whole tree, and memory is its largest process's peak."""
    if remove:
        shutil.rmtree(remove, ignore_errors=True)
    os.sync()
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=errors, env=os.environ | environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        os.sync()
        wall = time.perf_counter() - started
        out.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(f"{command} failed:\n{errors.read().decode()[-3000:]}")
        last = (out.read().splitlines() or [b""])[-1]
    cpu = usage.ru_utime + usage.ru_stime
    peak = usage.ru_maxrss / 1024
    printed = json.loads(last) if last.startswith(b"{") else {}
    kept = {k: v for k, v in printed.items() if isinstance(v, int | float) or k in ("stages", "error")}
    return {"wall": round(wall, 3), "cpu": round(cpu, 3), "peak_mib": round(peak), "printed": kept}


def warmed(command: Sequence[object], remove: Path | None, rehearse: bool = True) -> Run:
    """With the folders that it names in the page cache, and after a rehearsal, which has touched its memory before."""
    sources = [word for word in command if isinstance(word, Path) and word != remove]
    for path in (path for source in sources for path in source.rglob("*") if path.is_file()):
        with path.open("rb", 0) as file:
            while file.read(1 << 20):
                pass
    if rehearse:
        timed(command, remove)
    return timed(command, remove)


def moving_seconds(run: Run) -> float:
    """The stage in which bytes move, with no start-up."""
    return next(stage["seconds"] for stage in run["printed"]["stages"] if stage["stage"] == "Converting")


class Bench:
    def __init__(self, scratch: Path, rounds: int, earlier: Earlier | None = None) -> None:
        self.scratch = scratch
        self.rounds = rounds
        self.earlier = earlier
        self.runs: dict[str, list[Run]] = {}
        self.figures: list[dict[str, Any]] = []

    def time_commands(
        self, commands: dict[str, list[Any]], run: Callable[[list[Any]], Run] = timed, rounds: int | None = None
    ) -> None:
        """Interleave the commands. With --against, each of reshard's is paired with the earlier commit's."""
        jobs = {}
        pairs = {}
        for name, command in commands.items():
            jobs[name] = functools.partial(run, command)
            if self.earlier and command[: len(RESHARD)] == RESHARD:
                pairs[name] = f"{name}, at {self.earlier.commit}"
                jobs[pairs[name]] = functools.partial(run, self.earlier.command(command))
        self.interleave(jobs, rounds, alternate=bool(pairs))
        for name, earlier in pairs.items():
            for of, what in (("wall", "time"), ("cpu", "CPU"), ("peak_mib", "memory")):
                self.figure(f"{earlier}: times its {what}", self.ratio(name, earlier, of))

    def interleave(
        self, jobs: Mapping[str, Callable[[], Run]], rounds: int | None = None, alternate: bool = False
    ) -> None:
        """Run each job once a round. `alternate` reverses every other round, so that none gains from going second."""
        order = list(jobs)
        for _ in range(rounds or self.rounds):
            for name in order:
                self.runs.setdefault(name, []).append(jobs[name]())
            if alternate:
                order.reverse()
        for name in jobs:
            medians = {key: self.median(name, key) for key in ("wall", "cpu", "peak_mib") if key in self.runs[name][0]}
            print(f"  {name}: " + ", ".join(f"{key} {value:.4g}" for key, value in medians.items()), flush=True)

    def median(self, job: str, of: str | Callable[[Run], float] = "wall") -> float:
        return statistics.median(_value(run, of) for run in self.runs[job])

    def ratio(self, job: str, to: str, of: str | Callable[[Run], float] = "wall") -> float:
        pairs = zip(self.runs[job], self.runs[to], strict=True)
        return statistics.median(_value(a, of) / _value(b, of) for a, b in pairs)

    def figure(self, name: str, value: float, at_most: float | None = None, at_least: float | None = None) -> None:
        met = None
        target = None
        if at_most:
            met = value <= at_most
            target = f"at most {at_most}"
        elif at_least:
            met = value >= at_least
            target = f"at least {at_least}"
        self.figures.append(
            {"name": name, "value": round(value, 3), "at_most": at_most, "at_least": at_least, "met": met}
        )
        line = f"{name}: {value:.4g}"
        if target:
            line += f" (target {target}: {'met' if met else 'MISSED'})"
        print(line, flush=True)


def _value(run: Run, of: str | Callable[[Run], float]) -> float:
    return run[of] if isinstance(of, str) else of(run)
