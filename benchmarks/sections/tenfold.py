"""A model, and one with ten times its layers."""

import functools

from benchmarks import synthetic
from benchmarks.harness import Bench, convert, warmed
from tests.support.presets import PRESETS


def run(bench: Bench) -> None:
    out = bench.scratch / "out"
    commands = {}
    for name, layers in (("small", 1), ("large", 10)):
        config = PRESETS["qwen3-235b"] | {"num_hidden_layers": layers, "num_experts": 12, "vocab_size": 128 * layers}
        source = synthetic.save(bench.scratch / name, config, sparse=False)
        commands[name] = convert(source, out, "megatron", "--tp", 2, "--ep", 2, "--workers", 1)
    bench.time_commands(commands, functools.partial(warmed, remove=out))
    bench.figure("Ten times the model, times the time", bench.ratio("large", "small"), at_most=11)
    bench.figure("Ten times the model, times the memory", bench.ratio("large", "small", "peak_mib"), at_most=1.1)
