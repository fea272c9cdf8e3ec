"""Plan large models from their configs, and inspect a large index.

RESHARD_BENCH_CONFIGS may name a folder of further configs, each of which is planned to torch_dist.
"""

import json
import os
import pickle
import sys
from pathlib import Path

from benchmarks.harness import RESHARD, Bench, timed
from reshard.api.options import parse
from reshard.containers.dcp import INDEX
from reshard.planner.plan import make_plan
from tests.support.presets import PRESETS

DEEPSEEK = "--pp 16 --ep 64 --first-stage-layers 3 --last-stage-layers 2"
KIMI = "megatron --tp 2 --etp 1 --pp 16 --ep 32 --first-stage-layers 3 --last-stage-layers 2"
PLANS = (
    ("deepseek-v3", f"megatron {DEEPSEEK}"),
    ("deepseek-v3", f"megatron-legacy {DEEPSEEK}"),
    ("qwen3-235b", "megatron --tp 4 --etp 1 --pp 8 --ep 16 --first-stage-layers 11 --last-stage-layers 11"),
    ("glm-4.5", "megatron --tp 2 --etp 1 --pp 4 --ep 32"),
    ("gpt-oss-120b", "megatron --tp 2 --etp 1 --pp 4 --ep 8"),
    ("mixtral-8x22b", "megatron --tp 4 --pp 4 --ep 8"),
    ("llama-3.1-405b", "megatron --tp 8 --pp 16 --count-embedding --count-loss"),
)
RANK_FILES = 256


def save_index(config: Path, folder: Path) -> None:
    """Kimi-K2 at TP4 x ETP4: 279,125 chunks in sparse files, under an index that torch's own classes pickle."""
    import torch

    asked = parse("convert", config, {"to": "megatron", "tp": 4, "etp": 4, "ep": 32})
    plan = make_plan(asked.source.open_for_plan(), asked.target_format(), asked.request, asked.budget)
    for path, data in plan.target.every_small_file().items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(bytes(data))
    weights = folder / plan.target.folder
    ends = [0] * RANK_FILES
    index = pickle.loads((weights / INDEX).read_bytes())
    names = [f"__{n}_0.distcp" for n in range(RANK_FILES)]
    for number, (item, place) in enumerate(index.storage_data.items()):
        if item.offset is not None:  # as from many ranks, which share no objects
            object.__setattr__(item, "offset", torch.Size(list(item.offset)))
            place.relative_path = names[number % RANK_FILES]
            place.offset = ends[number % RANK_FILES]
            ends[number % RANK_FILES] += place.length
    for chunk in (chunk for entry in index.state_dict_metadata.values() for chunk in getattr(entry, "chunks", ())):
        chunk.offsets = torch.Size(list(chunk.offsets))
        chunk.sizes = torch.Size(list(chunk.sizes))
    (weights / INDEX).write_bytes(pickle.dumps(index))
    for name, end in zip(names, ends, strict=True):
        with (weights / name).open("wb") as file:
            file.truncate(end)


def run(bench: Bench) -> None:
    def plan(config: Path, flags: str) -> list[object]:
        return [*RESHARD, "plan", config, "--json", "--to", *flags.split()]

    for name, config in PRESETS.items():
        (bench.scratch / f"{name}.json").write_text(json.dumps(config))
    kimi = bench.scratch / "kimi-k2.json"
    saved = bench.scratch / "saved"
    timed([sys.executable, "-m", "benchmarks.sections.large_plans", kimi, saved])
    commands = {"Kimi-K2's plan": plan(kimi, KIMI), "Kimi-K2's inspect": [*RESHARD, "inspect", saved, "--json"]}
    bench.time_commands(commands)
    for name in commands:
        bench.figure(f"{name}, seconds", bench.median(name))
    commands = {f"{name} to {flags.split()[0]}": plan(bench.scratch / f"{name}.json", flags) for name, flags in PLANS}
    for config in sorted(Path(os.environ.get("RESHARD_BENCH_CONFIGS", bench.scratch / "none")).glob("*.json")):
        commands[config.stem] = plan(config, "megatron --mtp drop")
    bench.time_commands(commands, rounds=1)
    bench.figure("Slowest other plan, seconds", max(map(bench.median, commands)))
    bench.figure("Largest other plan, MiB", max(bench.median(job, "peak_mib") for job in commands), at_most=1024)


if __name__ == "__main__":
    save_index(*map(Path, sys.argv[1:]))
