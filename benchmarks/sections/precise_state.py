"""The state of an offloaded optimizer and of one that keeps remainders, beside cp. And Kimi-K2's plan with the latter.

Megatron-LM saves a Llama of 180M parameters at DP2, after one step on invented gradients.
"""

import dataclasses
import functools
import json
import sys
from pathlib import Path

import reshard
from benchmarks import synthetic
from benchmarks.harness import RESHARD, Bench, convert, timed, warmed
from benchmarks.sections.large_plans import KIMI
from benchmarks.sections.optimizer_state import CONFIG
from reshard.api.options import parse
from reshard.checkpoint.optimizer import MASTER, Training
from reshard.encodings.remainder import NARROW, remainder
from reshard.planner.plan import make_plan
from tests.oracle.trainer import Trainer
from tests.support.presets import PRESETS

AWARE = ["--use-distributed-optimizer", "--use-precision-aware-optimizer"]
KINDS = {
    "Remainders": AWARE,
    "Offloaded state": [*AWARE, "--optimizer-cpu-offload", "--optimizer-offload-fraction", "1"],
}


def save_kimi(config: Path, folder: Path) -> None:
    """Kimi-K2 with buckets of remainders at TP4 x PP4 x EP48, in sparse files."""
    layout = {"tp": 4, "etp": 1, "pp": 4, "ep": 48, "first_stage_layers": 16, "last_stage_layers": 15}
    asked = parse("convert", config, {"to": "megatron", **layout})
    source = asked.source.open_for_plan(with_state=True)
    assert source.optimizer
    state = source.optimizer.read(source.stored)
    for name, tensor in state.tensors.items():
        if name.endswith(MASTER):
            tensor.main.dtype = NARROW
            state.tensors[name] = tensor._replace(encoding=remainder(None))
    state = state._replace(training=Training([{"step": 1}], None, {}, {}, 0))
    source = dataclasses.replace(source, optimizer=source.optimizer._replace(read=lambda _: state))
    plan = make_plan(source, asked.target_format(), asked.request, asked.budget)
    for path, data in plan.target.every_small_file().items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(bytes(data))
    for path, size in plan.sizes.items():
        with (folder / path).open("wb") as file:
            file.truncate(size)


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


def time_kimi(bench: Bench) -> None:
    config = bench.scratch / "kimi-k2.json"
    config.write_text(json.dumps(PRESETS["kimi-k2"]))
    timed([sys.executable, "-m", __name__, config, bench.scratch / "kimi"])
    name = "Kimi-K2's plan with remainders"
    bench.time_commands({name: [*RESHARD, "plan", bench.scratch / "kimi", "--json", "--to", *KIMI.split()]}, rounds=1)
    bench.figure(f"{name}, seconds", bench.median(name))
    bench.figure(f"{name}, MiB", bench.median(name, "peak_mib"), at_most=1024)


def run(bench: Bench) -> None:
    save_runs(bench.scratch)
    time_runs(bench)
    time_kimi(bench)


if __name__ == "__main__":
    save_kimi(*map(Path, sys.argv[1:]))
