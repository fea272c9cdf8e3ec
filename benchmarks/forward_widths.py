"""The forward check at Qwen3-235B-A22B's real widths, with one dense layer and then more and more MoE layers.

Usage: python -m benchmarks.forward_widths SCRATCH_FOLDER [--slim] [MOE_LAYERS ...]

It needs 6 GB there, and 10 GB for each MoE layer. --slim keeps the widths but has 8 experts and 8,192 tokens, so that
many layers are cheap and the embedding does not hide what a layer takes.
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
from benchmarks.forward_measure import measured
from reshard.containers.safetensors import header_bytes

HIDDEN = 4096
FFN = 12288
EXPERT_FFN = 1536
HEADS = 64
KV_HEADS = 4
HEAD = 128
EXPERTS, VOCABULARY = (8, 8192) if "--slim" in sys.argv else (128, 151936)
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
    "mlp_only_layers": [0],
    "torch_dtype": "bfloat16",
}
POOL = 1 << 24
PIECE = 1 << 22


def shapes(layers: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    yield from (("model.embed_tokens.weight", (VOCABULARY, HIDDEN)), ("lm_head.weight", (VOCABULARY, HIDDEN)))
    yield "model.norm.weight", (HIDDEN,)
    for layer in range(layers):
        found = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
        found |= {"self_attn.q_proj": (HEADS * HEAD, HIDDEN), "self_attn.o_proj": (HIDDEN, HEADS * HEAD)}
        found |= {f"self_attn.{name}_proj": (KV_HEADS * HEAD, HIDDEN) for name in "kv"}
        found |= {f"self_attn.{name}_norm": (HEAD,) for name in "qk"}
        if layer:
            found["mlp.gate"] = (EXPERTS, HIDDEN)
            widths = {f"mlp.experts.{expert}": EXPERT_FFN for expert in range(EXPERTS)}
        else:
            widths = {"mlp": FFN}
        for mlp, width in widths.items():
            found |= {f"{mlp}.{name}_proj": (width, HIDDEN) for name in ("gate", "up")}
            found[f"{mlp}.down_proj"] = (HIDDEN, width)
        yield from ((f"model.layers.{layer}.{name}.weight", shape) for name, shape in found.items())


def write_model(folder: Path, layers: int) -> None:
    """Random weights, cut from one pool at random places: drawing billions afresh would take longer than the check."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}))
    random = np.random.default_rng(0)
    pool = (random.standard_normal(POOL, np.float32) * HIDDEN**-0.5).astype(ml_dtypes.bfloat16).view(np.uint16)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(header_bytes(((name, "bf16", shape) for name, shape in shapes(layers)), {"format": "pt"}))
        for _, shape in shapes(layers):
            if len(shape) == 1:
                file.write(random.uniform(0.5, 1.5, shape).astype(ml_dtypes.bfloat16).tobytes())
                continue
            for left in range(math.prod(shape), 0, -PIECE):
                file.write(pool[random.integers(POOL - PIECE) :][: min(left, PIECE)])


def main(scratch: str, counts: list[int]) -> None:
    for count in counts:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            source = Path(folder, "hf")
            target = Path(folder, "megatron")
            write_model(source, 1 + count)
            reshard.convert(source, target, to="megatron", verify="none", tp=2, ep=2, etp=1)
            print(f"1 dense and {count} MoE layers, {(source / 'model.safetensors').stat().st_size / 1e9:.1f} GB:")
            result = measured(source, target, "fp32", whole_model=False)
            assert result["ok"] and result["peak_gib"] < 12


if __name__ == "__main__":
    main(sys.argv[1], [int(count) for count in sys.argv[2:] if count != "--slim"] or [1, 3])
