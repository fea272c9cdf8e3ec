"""The usual one-off converter, to measure against: load Granite in transformers, split it, and save each rank.

python -m benchmarks.baseline HF_DIR OUT_DIR      TP2 x PP2 x EP2; timed only, never loaded in Megatron
"""

import itertools
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

WAYS = 2


def rank_state(model: torch.nn.Module, embedding: torch.Tensor, tp: int, pp: int, ep: int) -> dict[str, torch.Tensor]:
    config = model.config
    weights = model.state_dict()
    layers = config.num_hidden_layers // WAYS
    experts = config.num_local_experts // WAYS

    def share(tensor: torch.Tensor, axis: int) -> torch.Tensor:
        return tensor.chunk(WAYS, axis)[tp].clone(memory_format=torch.contiguous_format)

    state = {"output_layer.weight" if pp else "embedding.word_embeddings.weight": share(embedding, 0)}
    if pp:
        state["decoder.final_layernorm.weight"] = weights["model.norm.weight"].clone()
    for i in range(layers):
        source = f"model.layers.{pp * layers + i}."
        target = f"decoder.layers.{i}."
        groups = [
            weights[f"{source}self_attn.{x}_proj.weight"].unflatten(0, (config.num_key_value_heads, -1)) for x in "qkv"
        ]
        state[f"{target}self_attention.linear_qkv.weight"] = share(torch.cat(groups, 1).flatten(0, 1), 0)
        state[f"{target}self_attention.linear_qkv.layer_norm_weight"] = weights[
            f"{source}input_layernorm.weight"
        ].clone()
        state[f"{target}self_attention.linear_proj.weight"] = share(weights[f"{source}self_attn.o_proj.weight"], 1)
        state[f"{target}pre_mlp_layernorm.weight"] = weights[f"{source}post_attention_layernorm.weight"].clone()
        state[f"{target}mlp.router.weight"] = weights[f"{source}block_sparse_moe.router.weight"].clone()
        first, second = (weights[f"{source}block_sparse_moe.experts.{name}"] for name in ("gate_up_proj", "down_proj"))
        for j in range(experts):
            expert = f"{target}mlp.experts.local_experts.{j}."
            halves = first[ep * experts + j].chunk(2)
            state[f"{expert}linear_fc1.weight"] = torch.cat([half.chunk(WAYS)[tp] for half in halves])
            state[f"{expert}linear_fc2.weight"] = share(second[ep * experts + j], 1)
    return state


def main(source: str, target: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    embedding = model.state_dict()["model.embed_tokens.weight"]
    embedding = torch.nn.functional.pad(embedding, (0, 0, 0, -len(embedding) % (128 * WAYS)))
    for tp, pp, ep in itertools.product(range(WAYS), repeat=3):
        folder = Path(target, f"release/mp_rank_{tp:02d}_{pp:03d}_{ep:03d}")
        folder.mkdir(parents=True)
        state = {"model": rank_state(model, embedding, tp, pp, ep), "checkpoint_version": 3.0, "iteration": 0}
        torch.save(state, folder / "model_optim_rng.pt")
    Path(target, "latest_checkpointed_iteration.txt").write_text("release")


if __name__ == "__main__":
    main(*sys.argv[1:])
