"""Merging a LoRA into every projection, and averaging: CPU-seconds, beside a plain conversion of the same model."""

import functools
import json
import math
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from benchmarks import synthetic
from benchmarks.harness import RESHARD, Bench, convert, warmed
from benchmarks.sections import values

WIDTHS = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
DENSE = {"model_type": "llama", "torch_dtype": "bfloat16", "num_hidden_layers": 2, "vocab_size": 1024} | WIDTHS
MODELS = {"dense": DENSE, "experts": values.CONFIG | {"num_hidden_layers": 2}}  # 0.9 GB and 1.3 GB
CPU_ALLOWED = {16: 2, 128: 4.5}  # by rank


def save_adapter(folder: Path, base: Path, rank: int) -> Path:
    """With fp32 factors, as PEFT saves them."""
    noise = np.random.default_rng(0).normal(0, 0.01, rank * WIDTHS["intermediate_size"]).astype(np.float32)
    factors = {}
    for path in base.glob("*.safetensors"):
        with safe_open(path, "np") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.offset_keys() if "_proj.weight" in key}
        for key, (rows, columns) in shapes.items():
            module = f"base_model.model.{key.removesuffix('.weight')}"
            for letter, shape in (("A", (rank, columns)), ("B", (rows, rank))):
                factors[f"{module}.lora_{letter}.weight"] = noise[: math.prod(shape)].reshape(shape)
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 32}))
    return folder


def run(bench: Bench) -> None:
    out = bench.scratch / "out"
    for model, config in MODELS.items():
        base = synthetic.save(bench.scratch / model, config, False, 0.02)
        other = synthetic.save(bench.scratch / f"other {model}", config, False, 0.03)
        plain = f"{model}, plain"
        average = f"{model}, average of 2"
        merges = {rank: f"{model}, LoRA of rank {rank}" for rank in CPU_ALLOWED}
        commands = {plain: convert(base, out, "hf")}
        commands[average] = [*RESHARD, "average", base, other, out, "--to", "hf", "--verify", "none"]
        for rank, name in merges.items():
            adapter = save_adapter(bench.scratch / f"{model} {rank}", base, rank)
            commands[name] = convert(base, out, "hf", "--adapter", adapter)
        bench.time_commands(commands, functools.partial(warmed, remove=out, rehearse=False))
        allowed = {average: 1.7} | {name: CPU_ALLOWED[rank] for rank, name in merges.items()}
        for name, most in allowed.items():
            bench.figure(f"{name}, times a plain conversion's CPU", bench.ratio(name, plain, "cpu"), at_most=most)
