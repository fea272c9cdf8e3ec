"""Granite on local disk, to each Megatron format and back, beside cp and beside the load-and-split script."""

import functools
import sys

from benchmarks.harness import GRANITE_LAYOUT, Bench, convert, granite, timed, warmed

FORMATS = {"megatron": "torch_dist", "megatron-legacy": "rank files"}


def run(bench: Bench) -> None:
    model = granite()
    out = bench.scratch / "out"
    commands = {"cp hf": ["cp", "-rL", "--reflink=never", model, out]}
    for to, name in FORMATS.items():
        timed(convert(model, bench.scratch / to, to, *GRANITE_LAYOUT))
        commands[f"{name} to hf"] = convert(bench.scratch / to, out, "hf")
        commands[f"cp {name}"] = ["cp", "-r", "--reflink=never", bench.scratch / to, out]
        commands[f"hf to {name}"] = convert(model, out, to, *GRANITE_LAYOUT)
    commands["verified"] = convert(model, out, "megatron-legacy", *GRANITE_LAYOUT, verify="bytes")
    commands["one worker"] = convert(model, out, "megatron-legacy", *GRANITE_LAYOUT, "--workers", 1)
    commands["baseline"] = [sys.executable, "-m", "benchmarks.baseline", model, out]
    bench.time_commands(commands, functools.partial(warmed, remove=out))
    for name in FORMATS.values():
        bench.figure(f"HF to {name}, times cp", bench.ratio(f"hf to {name}", f"cp {name}"), at_most=1.15)
        bench.figure(f"{name} to HF, times cp", bench.ratio(f"{name} to hf", "cp hf"), at_most=1.2)
    bench.figure("Times as fast as load-and-split", bench.ratio("baseline", "hf to rank files"), at_least=4)
    bench.figure("--verify bytes, times none", bench.ratio("verified", "hf to rank files"), at_most=2)
    bench.figure("One worker's peak, MiB", max(run["peak_mib"] for run in bench.runs["one worker"]), at_most=512)
    size = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    bench.figure("Read, times the source", bench.runs["one worker"][0]["printed"]["read_bytes"] / size, at_most=1.05)
