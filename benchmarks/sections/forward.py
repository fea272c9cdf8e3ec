"""The forward check on 8 CPU ranks: its CPU beside one run in transformers, its memory by depth, all of Granite."""

import functools
import os
import sys
from pathlib import Path
from unittest import mock

from benchmarks import synthetic
from benchmarks.forward_measure import forward_check, measured
from benchmarks.harness import GRANITE_LAYOUT, NEWEST_MEGATRON, Bench, Run, convert, granite, timed
from tests.support.presets import PRESETS

QWEN3_30B = PRESETS["qwen3-235b"] | {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_experts": 32,
    "vocab_size": 4096,
}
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
    pairs = {f"Granite, {count} layers": _granite(bench, count) for count in (2, 6, 12)}
    qwen = synthetic.save(bench.scratch / "qwen", QWEN3_30B, sparse=False, spread=0.02)
    pairs["Qwen3-30B's widths"] = _converted(qwen, bench.scratch / "qwen-megatron", "--ep", 8)
    for name in ("Granite, 6 layers", "Qwen3-30B's widths"):
        source, target = pairs.pop(name)
        tokens = _checked(forward_check(source, target))["tokens"]
        one_run = functools.partial(measured, [sys.executable, "-c", ONE_RUN, source, tokens])
        bench.interleave({name: functools.partial(_checked, forward_check(source, target)), f"{name}, once": one_run})
        bench.figure(
            f"{name}: CPU over one run in transformers", bench.ratio(name, f"{name}, once", "cpu"), at_most=2.5
        )

    bench.interleave({name: functools.partial(_checked, forward_check(*pair)) for name, pair in pairs.items()})
    for deep, shallow, most in ((6, 2, 1.15), (12, 6, 1.05)):
        growth = bench.ratio(f"Granite, {deep} layers", f"Granite, {shallow} layers", "peak_mib")
        bench.figure(f"Peak memory of all processes, {deep} layers over {shallow}", growth, at_most=most)

    whole = _converted(granite(), bench.scratch / "granite-megatron", *GRANITE_LAYOUT)
    bench.time_commands({"Granite": forward_check(*whole)}, _checked)
    bench.figure("All of Granite, seconds", bench.median("Granite"))


def _granite(bench: Bench, layers: int) -> tuple[Path, Path]:
    cut = bench.scratch / f"granite-{layers}"
    timed(convert(granite(), cut, "hf", "--layers", f"0-{layers - 1}"))
    return _converted(cut, bench.scratch / f"granite-{layers}-megatron", *GRANITE_LAYOUT)


def _converted(source: Path, target: Path, *layout: object) -> tuple[Path, Path]:
    timed(convert(source, target, "megatron", *layout))
    return source, target


def _checked(command: list[object]) -> Run:
    run = measured(command)
    forward = run.pop("printed")["forward"]
    if not forward["ok"]:
        raise RuntimeError(f"{command} failed: {forward['first_mismatch']}")
    return run | {"tokens": forward["prompt"]["tokens"]}
