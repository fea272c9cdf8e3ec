"""2.3 GB of weights and Adam's state between verl's world sizes, and between trainers, beside cp."""

import functools
import sys

from benchmarks.harness import RESHARD, Bench, convert, timed, warmed


def run(bench: Bench) -> None:
    saved = bench.scratch
    out = bench.scratch / "out"
    timed([sys.executable, "-m", "benchmarks.verl_files", saved])
    like = ["--like", f"{saved}/fsdp2/global_step_1/actor/huggingface/config.json"]
    to_megatron = ["--optimizer", "keep", "--dtype", "bf16", "--ep", 2]
    timed(convert(saved / "fsdp2", saved / "megatron", "megatron", *to_megatron))
    # Each job, and the checkpoint whose copy writes as many bytes.
    jobs = {
        "verl FSDP2, 4 ranks to 3": (convert(saved / "fsdp2", out, "verl", "--world-size", 3), "fsdp2"),
        "verl FSDP1, 4 ranks to 3": (convert(saved / "fsdp1", out, "verl", "--world-size", 3), "fsdp2"),
        "Megatron to verl": (
            convert(saved / "megatron", out, "verl", "--world-size", 3, "--optimizer", "keep"),
            "fsdp2",
        ),
        "verl to Megatron": (convert(saved / "fsdp2", out, "megatron", *to_megatron), "megatron"),
        "DCP to Megatron": (convert(saved / "dcp", out, "megatron", *to_megatron, *like), "megatron"),
    }
    commands = {name: command for name, (command, _) in jobs.items()}
    commands |= {f"cp {name}": ["cp", "-r", "--reflink=never", saved / name, out] for name in ("fsdp2", "megatron")}
    bench.time_commands(commands, functools.partial(warmed, remove=out, rehearse=False))
    timed([*RESHARD, "verify", saved / "fsdp1", saved / "fsdp2", "--optimizer", "keep"])
    for name, (_, copied) in jobs.items():
        bench.figure(f"{name}, with its state, times cp", bench.ratio(name, f"cp {copied}"), at_most=1.5)
