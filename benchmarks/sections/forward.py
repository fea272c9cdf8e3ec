"""Granite's forward check at TP2 x PP2 x EP2. tests/long/forward_granite.py plants a fault in it."""

import functools
import os
from unittest import mock

from benchmarks.harness import GRANITE_LAYOUT, NEWEST_MEGATRON, RESHARD, Bench, convert, granite, timed, warmed


def run(bench: Bench) -> None:
    converted = bench.scratch / "converted"
    timed(convert(granite(), converted, "megatron", *GRANITE_LAYOUT))
    verify = [*RESHARD, "verify", "--level", "forward", "--json", granite(), converted]
    with mock.patch.dict(os.environ, PYTHONPATH=str(NEWEST_MEGATRON)):
        bench.time_commands({"forward check": verify}, functools.partial(warmed, remove=None, rehearse=False))
    bench.figure("Granite's forward check, seconds", bench.median("forward check"))
