"""Prove a model that this machine cannot hold: three layers of Qwen3-235B-A22B's widths and experts, at EP 8.

Usage: python -m tests.long.forward_widths SCRATCH_FOLDER     (needs 36 GB there)
"""

import json
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np

import reshard
from benchmarks.forward_measure import forward_check, show, watched
from reshard.containers.safetensors import header_bytes

HIDDEN = 4096
FFN = 12288
EXPERT_FFN = 1536
HEADS = 64
KV_HEADS = 4
HEAD = 128
EXPERTS = 128
VOCABULARY = 151936
LAYERS = 3
MOST_MIB = 6 << 10
SWAPPED = (37, 101)
CONFIG = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": HIDDEN,
    "intermediate_size": FFN,
    "moe_intermediate_size": EXPERT_FFN,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "num_hidden_layers": LAYERS,
    "torch_dtype": "bfloat16",
}
POOL = 1 << 24
PIECE = 1 << 22


def shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    yield from (("model.embed_tokens.weight", (VOCABULARY, HIDDEN)), ("lm_head.weight", (VOCABULARY, HIDDEN)))
    yield "model.norm.weight", (HIDDEN,)
    for layer in range(LAYERS):
        found = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
        found |= {"self_attn.q_proj": (HEADS * HEAD, HIDDEN), "self_attn.o_proj": (HIDDEN, HEADS * HEAD)}
        found |= {f"self_attn.{name}_proj": (KV_HEADS * HEAD, HIDDEN) for name in "kv"}
        found |= {f"self_attn.{name}_norm": (HEAD,) for name in "qk"}
        found["mlp.gate"] = (EXPERTS, HIDDEN)
        for expert in range(EXPERTS):
            found |= {f"mlp.experts.{expert}.{name}_proj": (EXPERT_FFN, HIDDEN) for name in ("gate", "up")}
            found[f"mlp.experts.{expert}.down_proj"] = (HIDDEN, EXPERT_FFN)
        yield from ((f"model.layers.{layer}.{name}.weight", shape) for name, shape in found.items())


def write_model(folder: Path) -> None:
    """Random weights, cut from one pool at random places: drawing billions afresh would take longer than the check."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    random = np.random.default_rng(0)
    pool = (random.standard_normal(POOL, np.float32) * HIDDEN**-0.5).astype(ml_dtypes.bfloat16).view(np.uint16)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(header_bytes(((name, "bf16", shape) for name, shape in shapes()), {"format": "pt"}))
        for _, shape in shapes():
            if len(shape) == 1:
                file.write(random.uniform(0.5, 1.5, shape).astype(ml_dtypes.bfloat16).tobytes())
                continue
            for left in range(math.prod(shape), 0, -PIECE):
                file.write(pool[random.integers(POOL - PIECE) :][: min(left, PIECE)])


def swap_experts(path: Path) -> None:
    """Exchange two experts of the last layer, in place."""
    data = np.memmap(path, np.uint8, "r+")
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(bytes(data[8:start]))
    for matrix in ("gate", "up", "down"):
        names = [f"model.layers.{LAYERS - 1}.mlp.experts.{expert}.{matrix}_proj.weight" for expert in SWAPPED]
        first, second = (data[start:][slice(*header[name]["data_offsets"])] for name in names)
        first[:], second[:] = second.copy(), first.copy()
    data.flush()


def checked(source: Path, target: Path) -> dict:
    run = watched(forward_check(source, target))
    show(run)
    forward = run["printed"]["forward"]
    assert run["peak_mib"] < MOST_MIB
    assert (forward["world_size"], forward["experts"]["exercised"]) == (8, LAYERS * EXPERTS)
    return forward


def main(folder: Path) -> None:
    source = folder / "hf"
    target = folder / "megatron"
    write_model(source)
    reshard.convert(source, target, to="megatron", verify="none", executor="local", ep=8)
    print(f"{(source / 'model.safetensors').stat().st_size / 1e9:.1f} GB a side. Clean:")
    clean = checked(source, target)
    assert clean["ok"] and clean["whole_model"]["all"]["top1"] == 1

    swap_experts(source / "model.safetensors")
    print(f"With experts {SWAPPED} of the last layer swapped:")
    mismatches = checked(source, target)["mismatches"]
    named = [(mismatch["layer"], mismatch["expert"]) for mismatch in mismatches if mismatch["module"] == "expert"]
    assert named == [(LAYERS - 1, expert) for expert in SWAPPED]


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        main(Path(scratch))
