"""The forward check on 8 CPU ranks: its CPU beside one run in transformers, its memory by depth, all of Granite."""

import functools
import os
import sys
from pathlib import Path
from unittest import mock

from benchmarks import synthetic
from benchmarks.forward_measure import forward_check, watched
from benchmarks.harness import GRANITE_LAYOUT, NEWEST_MEGATRON, WHOLE_TREE, Bench, Run, convert, granite, timed, warmed
from tests.support.presets import PRESETS

QWEN3_30B = PRESETS["qwen3-235b"] | {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_experts": 32,
    "vocab_size": 4096,
}
DEPTHS = (2, 6, 12)
# The built-in prompt, through a tokenizer and without one.
GRANITE_TOKENS = 259
RANDOM_TOKENS = 160
ONE_RUN = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    model(torch.arange(int(sys.argv[2]))[None])
"""


def run(bench: Bench) -> None:
    with mock.patch.dict(os.environ, PYTHONPATH=str(NEWEST_MEGATRON)):
        _run(bench)


def _run(bench: Bench) -> None:
    pairs = {f"Granite, {count} layers": _granite(bench, count) for count in DEPTHS}
    qwen = synthetic.save(bench.scratch / "qwen", QWEN3_30B, sparse=False, spread=0.02)
    pairs["Qwen3-30B's widths"] = _converted(qwen, bench.scratch / "qwen-megatron", "--ep", 8)
    for name, tokens in (("Granite, 6 layers", GRANITE_TOKENS), ("Qwen3-30B's widths", RANDOM_TOKENS)):
        source, target = pairs[name]
        once = f"{name}, in transformers"
        commands = {name: forward_check(source, target), once: [sys.executable, "-c", ONE_RUN, source, tokens]}
        bench.interleave({job: functools.partial(_timed, command) for job, command in commands.items()})
        bench.figure(f"{name}: CPU over one run in transformers", bench.ratio(name, once, "cpu"), at_most=2.5)

    for dtype in ("fp32", "bf16"):
        jobs = {}
        for count in DEPTHS:
            command = forward_check(*pairs[f"Granite, {count} layers"], "--verify-dtype", dtype)
            jobs[f"{count} layers in {dtype}"] = functools.partial(_peak, command)
        bench.interleave(jobs)
        for deep, shallow in ((6, 2), (12, 6)):
            growth = bench.ratio(f"{deep} layers in {dtype}", f"{shallow} layers in {dtype}", "peak_mib")
            bench.figure(f"Peak memory of all processes in {dtype}, {deep} layers over {shallow}", growth, at_most=1.15)

    _all_of_granite(bench)


def _all_of_granite(bench: Bench) -> None:
    """Each commit checks its own conversion, since an earlier one may not read ours."""
    versions = {"Granite": list}
    if bench.earlier:
        versions[f"Granite, at {bench.earlier.commit}"] = bench.earlier.command
    jobs = {}
    for number, (name, as_run) in enumerate(versions.items()):
        target = bench.scratch / f"granite-megatron-{number}"
        timed(as_run(convert(granite(), target, "megatron", *GRANITE_LAYOUT)))
        jobs[name] = functools.partial(_timed, as_run(forward_check(granite(), target)))
    bench.interleave(jobs, alternate=True)
    bench.figure("All of Granite, seconds", bench.median("Granite"))
    for earlier in list(jobs)[1:]:
        bench.figure(f"{earlier}: times as fast", bench.ratio(earlier, "Granite"))


def _granite(bench: Bench, layers: int) -> tuple[Path, Path]:
    cut = bench.scratch / f"granite-{layers}"
    timed(convert(granite(), cut, "hf", "--layers", f"0-{layers - 1}"))
    return _converted(cut, bench.scratch / f"granite-{layers}-megatron", *GRANITE_LAYOUT)


def _converted(source: Path, target: Path, *layout: object) -> tuple[Path, Path]:
    timed(convert(source, target, "megatron", *layout))
    return source, target


def _timed(command: list[object]) -> Run:
    return warmed([*WHOLE_TREE, *command], remove=None, rehearse=False)


def _peak(command: list[object]) -> Run:
    run = watched(command)
    if not run["printed"]["ok"]:
        raise RuntimeError(f"{command} failed: {run['printed']['first_mismatch']}")
    return {"peak_mib": run["peak_mib"]}
