"""2.5 GB of fp32 masters from each trainer's files, beside cp and the trainer's own merge script."""

import functools
import sys

from benchmarks.harness import RESHARD, ROOT, Bench, convert, timed, warmed

DEEPSPEED = ROOT / ".tools/deepspeed"
JOIN_DCP = "import sys; from torch.distributed.checkpoint.format_utils import *; dcp_to_torch_save(*sys.argv[1:])"
JOIN_SAFETENSORS = """
import os, sys, safetensors
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
keys = safetensors.safe_open(f"{sys.argv[1]}/shard-00001-model-00001-of-00001.safetensors", "pt").keys()
consolidate_safetensors_files(*sys.argv[1:], dict.fromkeys(keys, 1), num_threads=2)
"""


def run(bench: Bench) -> None:
    saved = bench.scratch
    out = bench.scratch / "out"
    timed([sys.executable, "-m", "benchmarks.trainer_files", "small", saved])
    into = ["bash", "-c", 'mkdir "$0" && exec "$@"', out]
    script = ["env", f"PYTHONPATH={DEEPSPEED}", sys.executable, "-P", f"{DEEPSPEED}/deepspeed/utils/zero_to_fp32.py"]
    theirs = {
        "zero2": [*script, saved / "zero2", out, "--safe_serialization"],
        "zero3": [*script, saved / "zero3", out, "--safe_serialization"],
        "dcp": [*into, sys.executable, "-c", JOIN_DCP, saved / "dcp", f"{out}/model.pt"],
        "automodel": [*into, sys.executable, "-c", JOIN_SAFETENSORS, saved / "automodel", out],
    }
    like = ["--like", f"{saved}/hf/config.json"]
    commands = {name: convert(saved / name, out, "hf", *like) for name in (*theirs, "verl")}
    commands |= {f"{name}, its own script": command for name, command in theirs.items()}
    commands["cp"] = ["cp", "-r", "--reflink=never", saved / "hf", out]
    bench.time_commands(commands, functools.partial(warmed, remove=out, rehearse=False))
    for name in (*theirs, "verl"):
        timed([*RESHARD, "verify", saved / "hf", saved / name])
        bench.figure(f"{name} to HF, times cp", bench.ratio(name, "cp"), at_most=1.2)
        if name in theirs:
            bench.figure(
                f"{name}, times as fast as its script", bench.ratio(f"{name}, its own script", name), at_least=3
            )
