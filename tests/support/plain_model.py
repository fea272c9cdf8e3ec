"""A Llama checkpoint of any size, made without torch, for tests that care only about bytes."""

import json
import math
from pathlib import Path

import numpy as np


def shapes(hidden, ffn, layers, vocab):
    named = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    for layer in (f"model.layers.{number}" for number in range(layers)):
        named |= {f"{layer}.self_attn.{name}_proj.weight": (hidden, hidden) for name in "qkvo"}
        named |= {f"{layer}.mlp.{name}_proj.weight": (ffn, hidden) for name in ("gate", "up")}
        named |= {f"{layer}.mlp.down_proj.weight": (hidden, ffn)}
        named |= {f"{layer}.{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    return named | {"lm_head.weight": (vocab, hidden)}


def save(folder, hidden=256, ffn=4096, layers=4, vocab=512, seed=0, filled=math.inf):
    """About 28 MB by default. Only the last `filled` elements of each tensor are written; the rest is a hole."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "vocab_size": vocab,
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    header, end = {}, 0
    for name, shape in shapes(hidden, ffn, layers, vocab).items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(seed)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in header.values():
            count = min(math.prod(entry["shape"]), filled)
            file.seek(8 + len(text) + entry["data_offsets"][1] - 2 * count)
            file.write(random.integers(0x3000, 0x4000, count, np.uint16))  # finite in bf16
    return folder
