"""Granite's forward check at TP2 x PP2 x EP2, beside the release. forward_granite.py plants a fault in it."""

import functools
import sys

from benchmarks.harness import GRANITE_LAYOUT, Bench, convert, granite, timed, warmed
from benchmarks.released import released


def run(bench: Bench) -> None:
    target, nothing = bench.scratch / "megatron", bench.scratch / "nothing"
    timed(convert(granite(), target, "megatron", *GRANITE_LAYOUT))
    command = [sys.executable, "-m", "reshard", "verify", granite(), target, "--level", "forward", "--json"]
    jobs = {"reshard": command, "released": released(command)}
    bench.interleave({name: functools.partial(warmed, words, nothing, False) for name, words in jobs.items()})
    bench.figure("Granite's forward check, times as fast as released", bench.ratio("released", "reshard"), at_least=3)
