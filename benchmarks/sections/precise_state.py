"""The state of an offloaded optimizer and of one that keeps remainders, beside cp. And Kimi-K2's plan with the latter.

Megatron-LM saves a Llama of 180M parameters at DP2, after one step on invented gradients.
"""

import functools
from pathlib import Path

import reshard
from benchmarks import kimi_state, synthetic
from benchmarks.harness import Bench, convert, timed, warmed
from benchmarks.sections.optimizer_state import CONFIG
from tests.oracle.trainer import Trainer

AWARE = ["--use-distributed-optimizer", "--use-precision-aware-optimizer"]
KINDS = {
    "Remainders": AWARE,
    "Offloaded state": [*AWARE, "--optimizer-cpu-offload", "--optimizer-offload-fraction", "1"],
}


def save_runs(folder: Path) -> None:
    seed = folder / "seed"
    timed(convert(synthetic.save(folder / "hf", CONFIG | {"num_hidden_layers": 14}, False, 0.02), seed, "megatron"))
    with Trainer("te", folder) as trainer:
        for name, flags in KINDS.items():
            started = [*reshard.args(seed).flags, "--finetune", *flags]
            trainer.run(2, started, ("invent gradients",), ("train", 1), ("save", "default", folder / name))


def time_runs(bench: Bench) -> None:
    out = bench.scratch / "out"
    commands = {}
    for name in KINDS:
        commands[name] = convert(bench.scratch / name, out, "megatron", "--tp", 2, "--pp", 2)
        commands[f"cp of {name}"] = ["cp", "-r", "--reflink=never", bench.scratch / name, out]
    bench.time_commands(commands, functools.partial(warmed, remove=out, rehearse=False))
    for name in KINDS:
        bench.figure(f"{name} to another layout, times cp", bench.ratio(name, f"cp of {name}"), at_most=1.5)
        bench.figure(f"{name}, MiB", bench.median(name, "peak_mib"))


def run(bench: Bench) -> None:
    save_runs(bench.scratch)
    time_runs(bench)
    kimi_state.time_plan(bench, "remainders")
