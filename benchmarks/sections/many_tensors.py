"""What each tensor costs: models of many small experts, with the read-back."""

import functools
import sys
from pathlib import Path

from benchmarks import synthetic
from benchmarks.earlier import Earlier
from benchmarks.harness import Bench, convert, timed
from tests.support.presets import PRESETS

FORMATS = {"megatron-legacy": "rank files", "megatron": "torch_dist"}
LAYOUT = ("--tp", 2, "--ep", 8)
YARDSTICK = "d1026a4"  # the commit against which the target is set
# The executor's threads stand for a cluster's workers, so this thread's CPU is what no cluster shortens.
DRIVE = """
import json, sys, time, reshard
reshard.convert(sys.argv[1], sys.argv[2], "megatron-legacy", pp=16, ep=64)
print(json.dumps({"driver_cpu": time.thread_time()}))
"""


def save(folder: Path, layers: int, experts: int, hidden: int, expert_ffn: int) -> Path:
    sizes = {"num_hidden_layers": layers, "num_experts": experts, "hidden_size": hidden}
    attention = {"head_dim": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = PRESETS["qwen3-235b"] | sizes | attention | {"moe_intermediate_size": expert_ffn, "vocab_size": 1024}
    return synthetic.save(folder, config, sparse=False)


def run(bench: Bench) -> None:
    _many_over_few(bench)
    _driver(bench)


def _many_over_few(bench: Bench) -> None:
    """18,651 tensors and 135, in 0.31 GB each."""
    out = bench.scratch / "out"
    sources = {
        "many": save(bench.scratch / "many", layers=24, experts=256, hidden=128, expert_ffn=64),
        "few": save(bench.scratch / "few", layers=4, experts=8, hidden=1024, expert_ffn=1536),
    }
    commands = {}
    for count, source in sources.items():
        for to, name in FORMATS.items():
            saved = bench.scratch / f"{count} as {name}"
            timed(convert(source, saved, to, *LAYOUT))
            commands[f"{count} to {name}"] = convert(source, out, to, *LAYOUT, verify="bytes")
            commands[f"{count} from {name}"] = convert(saved, out, "hf", verify="bytes")
    bench.time_commands(commands, functools.partial(timed, remove=out), rounds=min(bench.rounds, 3))
    for name in FORMATS.values():
        for way in (f"to {name}", f"from {name}"):
            ratio = bench.ratio(f"many {way}", f"few {way}", "cpu")
            target = 3 if way == "to rank files" else None
            bench.figure(f"18,651 tensors {way}, times the CPU of few", ratio, at_most=target)


def _driver(bench: Bench) -> None:
    """49,731 tensors, about DeepSeek-V3's count, to 1,024 rank files."""
    out = bench.scratch / "out"
    source = save(bench.scratch / "deep", layers=64, experts=256, hidden=32, expert_ffn=16)
    command: list[object] = [sys.executable, "-c", DRIVE, source, out]
    before = f"driver at {YARDSTICK}"
    commands = {"driver": command, before: Earlier(YARDSTICK, bench.scratch / "commits").command(command)}
    jobs = {name: functools.partial(timed, command, out) for name, command in commands.items()}
    bench.interleave(jobs, rounds=min(bench.rounds, 2), alternate=True)

    def driver_cpu(run: dict) -> float:
        return run["printed"]["driver_cpu"]

    bench.figure("The driver's thread at 49,731 tensors, CPU-seconds", bench.median("driver", driver_cpu))
    bench.figure(f"The same, times {YARDSTICK}'s", bench.ratio("driver", before, driver_cpu), at_most=0.333)
