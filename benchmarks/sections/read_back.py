"""Granite with --verify bytes: a copy, a conversion to torch_dist, and a cast."""

import functools

from benchmarks.harness import GRANITE_LAYOUT, Bench, convert, granite, warmed


def run(bench: Bench) -> None:
    out = bench.scratch / "out"
    commands = {
        "verified to hf": convert(granite(), out, "hf", verify="bytes"),
        "verified to torch_dist": convert(granite(), out, "megatron", *GRANITE_LAYOUT, verify="bytes"),
        "verified to fp16": convert(granite(), out, "hf", "--dtype", "fp16", verify="bytes"),
    }
    bench.time_commands(commands, functools.partial(warmed, remove=out, rehearse=False))
    for name in commands:
        bench.figure(f"{name}, CPU-seconds", bench.median(name, "cpu"))
