"""Megatron's optimizer state: Adam's beside a plain conversion, Muon's beside cp, and Kimi-K2's plan with Muon's.

Megatron-LM saves Llamas with invented moments: one of 42M parameters with Adam at DP8, whose state is found by position
and so must be proved, and one of 310M with Muon at DP2.
"""

import functools

import reshard
from benchmarks import kimi_state, synthetic
from benchmarks.harness import Bench, convert, timed, warmed
from tests.oracle.trainer import Trainer

RANKS = 8
WIDTHS = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
CONFIG = {"model_type": "llama", "torch_dtype": "bfloat16", "num_hidden_layers": 3, "vocab_size": 2048} | WIDTHS
AS_MANY_BYTES = CONFIG | {"num_hidden_layers": 23}  # the run has 14 bytes for each parameter


def run(bench: Bench) -> None:
    _adam(bench)
    _muon(bench)
    kimi_state.time_plan(bench, "Muon")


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
