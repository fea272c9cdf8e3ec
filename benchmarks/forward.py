"""Granite's forward check at TP2 x PP2 x EP2, beside the release. forward_granite.py plants a fault in it."""

import functools
import sys

from benchmarks.harness import GRANITE_LAYOUT, NEWEST_MEGATRON, Bench, convert, granite, timed, warmed
from benchmarks.released import released


def run(bench: Bench) -> None:
    ours, theirs, nothing = (bench.scratch / name for name in ("ours", "theirs", "nothing"))
    timed(convert(granite(), ours, "megatron", *GRANITE_LAYOUT))
    timed(released(convert(granite(), theirs, "megatron", *GRANITE_LAYOUT)))  # the release does not know muP
    verify = [sys.executable, "-m", "reshard", "verify", "--level", "forward", "--json", granite()]
    jobs = {"reshard": ["env", f"PYTHONPATH={NEWEST_MEGATRON}", *verify, ours], "released": released([*verify, theirs])}
    bench.interleave({name: functools.partial(warmed, words, nothing, False) for name, words in jobs.items()})
    bench.figure("Granite's forward check, times as fast as released", bench.ratio("released", "reshard"), at_least=3)
