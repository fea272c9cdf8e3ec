"""Optimizer state that is found by position, and so must be proved: CPU-seconds beside a plain conversion.

Megatron-LM saves a Llama of 42M parameters at DP8, with invented moments. The plain model has as many bytes.
"""

import functools

import reshard
from benchmarks import synthetic
from benchmarks.harness import Bench, convert, timed, warmed
from tests.oracle.trainer import Trainer

RANKS = 8
WIDTHS = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
CONFIG = {"model_type": "llama", "torch_dtype": "bfloat16", "num_hidden_layers": 3, "vocab_size": 2048} | WIDTHS
AS_MANY_BYTES = CONFIG | {"num_hidden_layers": 23}  # the run has 14 bytes for each parameter


def run(bench: Bench) -> None:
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
