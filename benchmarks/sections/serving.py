"""Granite's torch_dist through reshard.open, beside a plain read; and into vLLM, beside an export and a load."""

import contextlib
import functools
import os
import shutil
import sys
import time
from pathlib import Path

import reshard
from benchmarks.harness import GRANITE_LAYOUT, Bench, Run, convert, granite, timed, warmed

READS = [sys.executable, "-m", "benchmarks.open_reads"]
BY_ROWS = "model.embed_tokens.weight"
SHARES = 16


def run(bench: Bench) -> None:
    source = bench.scratch / "run"
    timed(convert(granite(), source, "megatron", *GRANITE_LAYOUT))
    reading(bench, source)
    slicing(bench, source)
    starting(bench, source)


def seconds(run: Run) -> float:
    return run["printed"]["seconds"]


def from_the_disk(command: list) -> Run:
    for path in command[-1].rglob("*.distcp"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return timed(command)


def reading(bench: Bench, source: Path) -> None:
    for where, job in {"disk": from_the_disk, "cache": functools.partial(warmed, remove=None, rehearse=False)}.items():
        bench.time_commands({f"{name}, {where}": [*READS, name, source] for name in ("first", "all", "plain")}, job)
        first = f"first, {where}"
        bench.figure(f"First tensor, from the {where}, seconds", bench.median(first, seconds), at_most=1)
        bench.figure(f"First tensor, from the {where}, seconds with Python and imports", bench.median(first))
        bench.figure(f"Every tensor, from the {where}, seconds", bench.median(f"all, {where}", seconds))
        ratio = bench.ratio(f"all, {where}", f"plain, {where}", seconds)
        bench.figure(f"Every tensor, from the {where}, times a plain read", ratio, at_most=1.2)
    runs = bench.runs["all, disk"] + bench.runs["all, cache"]
    beyond = max(run["peak_mib"] - run["printed"]["largest_mib"] for run in runs)
    bench.figure("Every tensor, peak MiB beyond the largest", beyond, at_most=512)


def slicing(bench: Bench, source: Path) -> None:
    with reshard.open(source, "np") as model:
        tensor = model.get_slice(BY_ROWS)
        rows = tensor.get_shape()[0] // SHARES
        worst = 0.0
        for top in range(0, SHARES * rows, rows):
            before = model.read_bytes
            size = tensor[top : top + rows].nbytes
            worst = max(worst, (model.read_bytes - before) / size)
    bench.figure(f"A slice of 1/{SHARES} fetches, times its size", worst, at_most=1.1)


def starting(bench: Bench, source: Path) -> None:
    """vLLM's process has made its imports already, and each start is a fork of it."""
    from tests.engines.judge import Engine  # with torch, which would count towards the peaks of the jobs above
    from tests.engines.process import EngineProcess
    from tests.engines.serving import starting_from

    export = bench.scratch / "export"
    with contextlib.closing(EngineProcess("vllm", bench.scratch)) as process:
        vllm = Engine("vllm", process)

        def ready(folder: Path, **options: object) -> Run:
            started = time.time()
            (at,) = vllm.session(folder, [["clock"]], dtype="bfloat16", **options)
            return {"wall": at - started}

        def by_export() -> Run:
            shutil.rmtree(export, ignore_errors=True)
            exporting = timed(convert(source, export, "hf", "--like", granite(), "--loader", "vllm", verify="bytes"))
            return {"wall": seconds(exporting) + ready(export)["wall"]}

        jobs = {"by the plug-in": lambda: ready(granite(), **starting_from(source)), "by an export": by_export}
        jobs["by the plug-in"]()  # for the imports of the model's code, and of reshard
        bench.interleave(jobs)
    bench.figure("vLLM is ready, times as soon", bench.ratio("by an export", "by the plug-in"), at_least=2)
