"""Megatron's optimizer state: Adam's beside a plain conversion, Muon's beside cp, and Kimi-K2's plan with Muon's.

Megatron-LM saves Llamas with invented moments: one of 42M parameters with Adam at DP8, whose state is found by position
and so must be proved, and one of 310M with Muon at DP2.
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
from reshard.api.options import parse
from reshard.checkpoint.optimizer import ADAM, MUON, Training, split_role
from reshard.planner.plan import make_plan
from tests.oracle.trainer import Trainer
from tests.support.presets import PRESETS

RANKS = 8
WIDTHS = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
CONFIG = {"model_type": "llama", "torch_dtype": "bfloat16", "num_hidden_layers": 3, "vocab_size": 2048} | WIDTHS
AS_MANY_BYTES = CONFIG | {"num_hidden_layers": 23}  # the run has 14 bytes for each parameter


def run(bench: Bench) -> None:
    _adam(bench)
    _muon(bench)
    _kimi(bench)


def _adam(bench: Bench) -> None:
    seed = bench.scratch / "seed"
    saved = bench.scratch / "run"
    out = bench.scratch / "out"
    timed(convert(synthetic.save(bench.scratch / "hf", CONFIG, False, 0.02), seed, "megatron"))
    flags = [*reshard.args(seed).flags, "--finetune", "--use-distributed-optimizer", "--global-batch-size", str(RANKS)]
    with Trainer("local", bench.scratch) as trainer:
        trainer.run(RANKS, flags, ("invent",), ("save", "default", saved))
    commands = {
        "plain": convert(synthetic.save(bench.scratch / "plain", AS_MANY_BYTES, False, 0.02), out, "hf"),
        "by position": convert(saved, out, "megatron", "--tp", 2),
    }
    bench.time_commands(commands, functools.partial(warmed, remove=out, rehearse=False))
    times = bench.ratio("by position", "plain", "cpu")
    bench.figure("Optimizer state by position, times a plain conversion's CPU", times, at_most=1.6)


def _muon(bench: Bench) -> None:
    seed = bench.scratch / "muon seed"
    saved = bench.scratch / "muon"
    out = bench.scratch / "out"
    model = synthetic.save(bench.scratch / "muon hf", CONFIG | {"num_hidden_layers": 24}, False, 0.02)
    timed(convert(model, seed, "megatron"))
    flags = [*reshard.args(seed).flags, "--finetune", "--optimizer", "dist_muon"]
    with Trainer("local", bench.scratch) as trainer:
        trainer.run(2, flags, ("invent",), ("save", "default", saved))
    commands = {
        "Muon": convert(saved, out, "megatron", "--tp", 2, "--pp", 2),
        "cp": ["cp", "-r", "--reflink=never", saved, out],
    }
    bench.time_commands(commands, functools.partial(warmed, remove=out, rehearse=False))
    bench.figure("Muon's state to another layout, times cp", bench.ratio("Muon", "cp"), at_most=1.5)
    bench.figure("Muon's state to another layout, MiB", bench.median("Muon", "peak_mib"))


def _kimi(bench: Bench) -> None:
    config = bench.scratch / "kimi-k2.json"
    config.write_text(json.dumps(PRESETS["kimi-k2"]))
    saved = bench.scratch / "kimi"
    timed([sys.executable, "-m", "benchmarks.sections.optimizer_state", config, saved])
    name = "Kimi-K2's plan with Muon's state"
    bench.time_commands({name: [*RESHARD, "plan", saved, "--json", "--to", *KIMI.split()]}, rounds=1)
    bench.figure(f"{name}, seconds", bench.median(name))
    bench.figure(f"{name}, MiB", bench.median(name, "peak_mib"), at_most=1024)


def save_kimi(config: Path, folder: Path) -> None:
    """Kimi-K2 with Muon's state at TP4 x PP4 x EP48, in sparse files."""
    layout = {"tp": 4, "etp": 1, "pp": 4, "ep": 48, "first_stage_layers": 16, "last_stage_layers": 15}
    asked = parse("convert", config, {"to": "megatron", **layout})
    source = asked.source.open_for_plan(with_state=True)
    assert source.optimizer
    state = source.optimizer.read(source.stored)
    tensors = {}
    for name, tensor in state.tensors.items():
        weight, role = split_role(name)
        if role in ADAM.moments and len(tensor.main.shape) == 2 and weight not in ("embed", "head"):
            name = weight + MUON.moments[0]
        tensors[name] = tensor._replace(components=(tensor.main.named(name),))
    settings = {"optimizer": "muon", "use_distributed_optimizer": True}
    groups = [{"wd_mult": 1.0}, {"optimizer": "adam", "step": 1}]
    state = state._replace(tensors=tensors, training=Training(groups, None, {}, {}, 0, settings=settings))
    source = dataclasses.replace(source, optimizer=source.optimizer._replace(read=lambda _: state))
    plan = make_plan(source, asked.target_format(), asked.request, asked.budget)
    for path, data in plan.target.every_small_file().items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(bytes(data))
    for path, size in plan.sizes.items():
        with (folder / path).open("wb") as file:
            file.truncate(size)


if __name__ == "__main__":
    save_kimi(*map(Path, sys.argv[1:]))
