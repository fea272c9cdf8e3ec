"""Plan each large model from its config, at a layout that people train it in."""

import functools
import json
import sys

from benchmarks.harness import Bench, timed
from tests.support.presets import PRESETS

DEEPSEEK = "--pp 16 --ep 64 --first-stage-layers 3 --last-stage-layers 2"
PLANS = (
    ("deepseek-v3", f"megatron {DEEPSEEK}"),
    ("deepseek-v3", f"megatron-legacy {DEEPSEEK}"),
    ("kimi-k2", "megatron --tp 2 --etp 1 --pp 16 --ep 32 --first-stage-layers 3 --last-stage-layers 2"),
    ("qwen3-235b", "megatron --tp 4 --etp 1 --pp 8 --ep 16 --first-stage-layers 11 --last-stage-layers 11"),
    ("glm-4.5", "megatron --tp 2 --etp 1 --pp 4 --ep 32"),
    ("gpt-oss-120b", "megatron --tp 2 --etp 1 --pp 4 --ep 8"),
    ("mixtral-8x22b", "megatron --tp 4 --pp 4 --ep 8"),
    ("llama-3.1-405b", "megatron --tp 8 --pp 16 --count-embedding --count-loss"),
)


def run(bench: Bench) -> None:
    jobs = {}
    for name, flags in PLANS:
        (config := bench.scratch / f"{name}.json").write_text(json.dumps(PRESETS[name]))
        command = [sys.executable, "-m", "reshard", "plan", config, "--json", "--to", *flags.split()]
        jobs[f"{name} to {flags.split()[0]}"] = functools.partial(timed, command)
    bench.interleave(jobs, rounds=1)
    bench.figure("Slowest plan, seconds", max(map(bench.median, jobs)), at_most=15)
    bench.figure("Largest plan, MiB", max(bench.median(job, "peak_mib") for job in jobs), at_most=2048)
