"""Kimi-K2 with optimizer state at TP4 x PP4 x EP48, in sparse files, and what its plan at another layout costs."""

import dataclasses
import json
import sys
from pathlib import Path

from benchmarks.harness import RESHARD, Bench, timed
from benchmarks.sections.large_plans import KIMI
from reshard.api.options import parse
from reshard.checkpoint.optimizer import ADAM, MASTER, MUON, State, Training, split_role
from reshard.encodings.remainder import NARROW, remainder
from reshard.planner.plan import make_plan
from tests.support.presets import PRESETS

LAYOUT = {"tp": 4, "etp": 1, "pp": 4, "ep": 48, "first_stage_layers": 16, "last_stage_layers": 15}


def _with_muon(state: State) -> State:
    tensors = {}
    for name, tensor in state.tensors.items():
        weight, role = split_role(name)
        if role in ADAM.moments and len(tensor.main.shape) == 2 and weight not in ("embed", "head"):
            name = weight + MUON.moments[0]
        tensors[name] = tensor._replace(components=(tensor.main.named(name),))
    settings = {"optimizer": "muon", "use_distributed_optimizer": True}
    groups = [{"wd_mult": 1.0}, {"optimizer": "adam", "step": 1}]
    return state._replace(tensors=tensors, training=Training(groups, None, {}, {}, 0, settings=settings))


def _with_remainders(state: State) -> State:
    for name, tensor in state.tensors.items():
        if name.endswith(MASTER):
            tensor.main.dtype = NARROW
            state.tensors[name] = tensor._replace(encoding=remainder(None))
    return state._replace(training=Training([{"step": 1}], None, {}, {}, 0))


KINDS = {"Muon": _with_muon, "remainders": _with_remainders}


def time_plan(bench: Bench, kind: str) -> None:
    config = bench.scratch / "kimi-k2.json"
    config.write_text(json.dumps(PRESETS["kimi-k2"]))
    saved = bench.scratch / "kimi"
    timed([sys.executable, "-m", "benchmarks.kimi_state", kind, config, saved])  # or its peak would be the plan's too
    name = f"Kimi-K2's plan with {kind}"
    bench.time_commands({name: [*RESHARD, "plan", saved, "--json", "--to", *KIMI.split()]}, rounds=1)
    bench.figure(f"{name}, seconds", bench.median(name))
    bench.figure(f"{name}, MiB", bench.median(name, "peak_mib"), at_most=1024)


def _save(kind: str, config: Path, folder: Path) -> None:
    asked = parse("convert", config, {"to": "megatron", **LAYOUT})
    source = asked.source.open_for_plan(with_state=True)
    assert source.optimizer
    state = KINDS[kind](source.optimizer.read(source.stored))
    source = dataclasses.replace(source, optimizer=source.optimizer._replace(read=lambda _: state))
    plan = make_plan(source, asked.target_format(), asked.request, asked.budget)
    for path, data in plan.target.every_small_file().items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(bytes(data))
    for path, size in plan.sizes.items():
        with (folder / path).open("wb") as file:
            file.truncate(size)


if __name__ == "__main__":
    _save(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
