"""A tiny model of any causal type of transformers, with its own defaults for all but its sizes."""

import dataclasses
import math

import torch
import transformers

from reshard.containers.safetensors import header_bytes
from tests.support import tiny

MOST_PARAMETERS = 20_000_000
_SIZES = {
    301: "vocab_size",
    64: "hidden_size d_model n_embd max_position_embeddings n_positions",
    88: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim intermediate_size_mlp",
    24: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank kv_lora_rank",
    16: "head_dim v_head_dim linear_key_head_dim linear_value_head_dim",
    8: "qk_nope_head_dim qk_rope_head_dim",
    6: "sliding_window",
    4: """
        num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_attention_heads n_head n_heads
        num_heads decoder_attention_heads encoder_attention_heads num_experts num_local_experts n_routed_experts
        moe_num_experts linear_num_value_heads
    """,
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads eos_token_id",
    1: "n_group topk_group n_shared_experts first_k_dense_replace bos_token_id",
    0: "pad_token_id num_nextn_predict_layers num_mtp_layers",
}


def config(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    declared = {field.name: field.default for field in dataclasses.fields(kind)}
    sizes = {name: size for size, names in _SIZES.items() for name in names.split() if name in declared}
    if declared.get("sliding_window") is None:
        sizes.pop("sliding_window", None)
    if "kv_lora_rank" in declared:  # latent attention has no groups, and derives the size of its heads
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
        sizes.pop("head_dim", None)
    return kind(**sizes | changes)


def build(model_type, **changes):
    """An fp32 model whose values are exact in bf16."""
    small = config(model_type, **changes)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(small).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(small, dtype=torch.float32, attn_implementation="eager")
    return tiny.enliven(model)


def save_hollow(path, model_type):
    """The type at its default size, in a sparse file that holds nothing but its header."""
    usual = transformers.CONFIG_MAPPING[model_type]()
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(usual).state_dict()
    usual.save_pretrained(path)
    header = header_bytes([(key, "bf16", tuple(value.shape)) for key, value in state.items()], {"format": "pt"})
    with open(path / "model.safetensors", "wb") as file:
        file.write(header)
        file.truncate(len(header) + sum(2 * math.prod(value.shape) for value in state.values()))


def save(path, model_type, **changes):
    build(model_type, **changes).save_pretrained(path)
    return path
