"""`diff` where every tensor differs: CPU-seconds on a 2.5 GB MoE, beside a plain conversion of it."""

import functools

from benchmarks import synthetic
from benchmarks.harness import RESHARD, Bench, convert, timed, warmed
from benchmarks.sections.values import CONFIG

FINDS_DIFFERENCES = ["bash", "-c", '"$@"; test $? = 1', "diff"]


def run(bench: Bench) -> None:
    plain = synthetic.save(bench.scratch / "plain", CONFIG, False, 0.02)
    out = bench.scratch / "out"
    others = {"other values": synthetic.save(bench.scratch / "other", CONFIG, False, 0.03)}
    for dtype in ("fp8", "int4"):
        copy = bench.scratch / dtype
        timed(convert(plain, copy, "hf", "--dtype", dtype, "--loader", "vllm"))
        others[f"its {dtype} copy"] = copy
    diffs = {f"diff against {name}": [*FINDS_DIFFERENCES, *RESHARD, "diff", plain, b] for name, b in others.items()}
    commands = {"plain": convert(plain, out, "hf")} | diffs
    bench.time_commands(commands, functools.partial(warmed, remove=out, rehearse=False))
    for name in diffs:
        bench.figure(f"{name}, times a plain conversion's CPU", bench.ratio(name, "plain", "cpu"), at_most=2.5)
