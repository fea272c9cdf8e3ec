"""Ray against the local executor, start-up left out."""

import functools

from benchmarks.harness import GRANITE_LAYOUT, Bench, convert, granite, moving_seconds, timed


def run(bench: Bench) -> None:
    out = bench.scratch / "out"
    command = convert(granite(), out, "megatron", *GRANITE_LAYOUT, "--executor")
    bench.interleave({name: functools.partial(timed, [*command, name], out) for name in ("local", "ray")})
    bench.figure("Ray, times local, while moving", bench.ratio("ray", "local", moving_seconds), at_most=1.1)
