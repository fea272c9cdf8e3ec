"""A ZeRO run with its state, to DeepSpeed's universal form and to Megatron, beside cp and ds_to_universal.py.

DeepSpeed trains a Llama of 190M parameters for one step on two ranks, and saves it: 2.6 GB at stage 2, 2.3 GB at 3.
"""

import functools
import sys

from benchmarks import synthetic
from benchmarks.harness import ROOT, Bench, convert, warmed
from tests.oracle.deepspeed import OVERLAY, DeepSpeed

WIDTHS = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16, "num_key_value_heads": 4}
CONFIG = {"model_type": "llama", "torch_dtype": "bfloat16", "num_hidden_layers": 4, "vocab_size": 2048} | WIDTHS
STAGES = (2, 3)
BUCKETS = {"reduce_bucket_size": 20_000_000, "allgather_bucket_size": 20_000_000}
SCRIPT = [
    *("env", f"PYTHONPATH={ROOT / '.tools' / OVERLAY}", "DS_ACCELERATOR=cpu"),
    *(sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"),
]


def run(bench: Bench) -> None:
    save(bench)
    for stage in STAGES:
        measure(bench, stage)


def save(bench: Bench) -> None:
    model = synthetic.save(bench.scratch / "hf", CONFIG, False, 0.02)
    with DeepSpeed(bench.scratch) as trainer:
        for stage in STAGES:
            trainer.run(2, model, ("train", 1), ("save", bench.scratch / f"zero{stage}"), stage=stage, zero=BUCKETS)


def measure(bench: Bench, stage: int) -> None:
    saved = bench.scratch / f"zero{stage}"
    out = bench.scratch / "out"
    like = ["--like", f"{bench.scratch}/hf/config.json"]
    universal, megatron, script, cp = (f"ZeRO {stage}, {what}" for what in ("universal", "Megatron", "script", "cp"))
    commands = {
        universal: convert(saved, out, "deepspeed", *like),
        megatron: convert(saved, out, "megatron", *like, "--optimizer", "keep", "--tp", 2),
        script: [*SCRIPT, "--input_folder", saved / "global_step1", "--output_folder", f"{out}/global_step1"],
        cp: ["cp", "-r", "--reflink=never", saved, out],
    }
    bench.time_commands(commands, functools.partial(warmed, remove=out, rehearse=False))
    for name in (universal, megatron):
        bench.figure(f"{name}, times cp", bench.ratio(name, cp), at_most=1.5)
        bench.figure(f"{name}, MiB", bench.median(name, "peak_mib"), at_most=512)
    bench.figure(f"{universal}, times as fast as ds_to_universal.py", bench.ratio(script, universal), at_least=5)
