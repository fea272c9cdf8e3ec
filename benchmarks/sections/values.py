"""What a change of values costs: CPU-seconds of whole jobs on a 2.5 GB MoE, beside a plain conversion of it."""

import functools
import sys

from benchmarks import synthetic
from benchmarks.harness import ROOT, Bench, convert, timed, warmed
from tests.support.presets import PRESETS

SMALLER = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 64, "num_hidden_layers": 4}
CONFIG = PRESETS["qwen3-235b"] | SMALLER | {"num_attention_heads": 32, "vocab_size": 1024}
FORMS = ("fp8", "fp8-ue8m0", "int4", "mxfp4", "mxfp8", "nvfp4")
PEER = ROOT / ".tools/llmcompressor"
SCHEMES = {"fp8": "FP8_BLOCK", "int4": "W4A16", "nvfp4": "NVFP4A16"}
# Its model-free path imports these, and uses none.
ABSENT = (
    "datasets datasets.formatting datasets.formatting.formatting datasets.arrow_dataset pandas "
    "auto_round auto_round.schemes auto_round.utils auto_round.wrapper"
)
PTQ = f"""
import sys
from unittest.mock import MagicMock
from importlib.machinery import ModuleSpec
import transformers
for name in "{ABSENT}".split():
    sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None), __path__=[])
from llmcompressor import model_free_ptq
ignore = ["lm_head", "re:.*embed_tokens", "re:.*mlp.gate$"]
model_free_ptq(*sys.argv[1:3], scheme=sys.argv[3], ignore=ignore, max_workers=2, device="cpu")
"""


def cpu_allowed(job: str) -> float:
    """The target for a job, in plain conversions."""
    if job == "to nvfp4":  # it reads twice
        return 2
    if job.removeprefix("to ") in FORMS:
        return 1.5
    return 1.25


def run(bench: Bench) -> None:
    plain = synthetic.save(bench.scratch / "plain", CONFIG, False, 0.02)
    out = bench.scratch / "out"
    tiny = synthetic.save(bench.scratch / "tiny", CONFIG, False, 1e-6)  # subnormal in fp16
    commands = {"plain": convert(plain, out, "hf")}
    commands |= {
        f"to {dtype}": convert(plain, out, "hf", "--dtype", dtype, "--loader", "vllm") for dtype in ("fp16", *FORMS)
    }
    commands["tiny values to fp16"] = convert(tiny, out, "hf", "--dtype", "fp16")
    for dtype in FORMS[:1] + FORMS[2:]:
        timed(convert(plain, bench.scratch / dtype, "hf", "--dtype", dtype, "--loader", "vllm"))
        commands[f"from {dtype}"] = convert(bench.scratch / dtype, out, "hf", "--dtype", "bf16")
    bench.time_commands(commands, functools.partial(warmed, remove=out, rehearse=False))
    for name in commands:
        if name != "plain":
            times = bench.ratio(name, "plain", "cpu")
            bench.figure(f"{name}, times a plain conversion's CPU", times, at_most=cpu_allowed(name))
    bench.figure(
        "Largest process of two workers, MiB", max(bench.median(name, "peak_mib") for name in commands), at_most=1024
    )
    if PEER.exists():
        peer = ["env", f"PYTHONPATH={PEER}", sys.executable, "-c", PTQ, plain, out]
        jobs = {f"llm-compressor to {d}": functools.partial(warmed, [*peer, s], out, False) for d, s in SCHEMES.items()}
        bench.interleave(jobs, rounds=1)
        for name in jobs:
            bench.figure(f"{name}, times reshard's seconds", bench.median(name) / bench.median(name.partition(" ")[2]))
