"""How long the commands that move nothing take."""

import functools
import sys

from benchmarks.harness import GRANITE_LAYOUT, Bench, convert, granite, timed


def run(bench: Bench) -> None:
    sources = {"hf": granite()} | {to: bench.scratch / to for to in ("megatron", "megatron-legacy")}
    for to in ("megatron", "megatron-legacy"):
        timed(convert(granite(), sources[to], to, *GRANITE_LAYOUT))
    commands = {"help": ["--help"]} | {name: ["inspect", source] for name, source in sources.items()}
    reshard = [sys.executable, "-m", "reshard"]
    bench.interleave({name: functools.partial(timed, reshard + words) for name, words in commands.items()})
    bench.figure("--help, seconds", bench.median("help"), at_most=0.3)
    for name in sources:
        bench.figure(f"inspect Granite as {name}, seconds", bench.median(name), at_most=0.5)
