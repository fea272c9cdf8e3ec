"""Mistakes that converters make, planted in layer 1 of a transformers model. Each returns where it must be found."""

import torch

LAYER = 1


def mlp(model):
    layer = model.model.layers[LAYER]
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def router(model):
    return getattr(mlp(model), "router", None) or mlp(model).gate


def attention(model):
    return model.model.layers[LAYER].self_attn


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


def swapped_experts(model):
    for weight in mlp(model).experts.parameters():
        swap(weight[1], weight[3])
    return "expert", 1


def swapped_gate_and_up(model):
    if not hasattr(mlp(model), "experts"):
        swap(mlp(model).gate_proj.weight, mlp(model).up_proj.weight)
        return "mlp", None
    fused = mlp(model).experts.gate_up_proj[2]
    swap(*((fused[:, ::2], fused[:, 1::2]) if model.config.model_type == "gpt_oss" else fused.chunk(2)))
    return "expert", 2


def three_percent_too_large(model):
    if not hasattr(mlp(model), "experts"):
        mlp(model).down_proj.weight.mul_(1.03)
        return "mlp", None
    mlp(model).experts.down_proj[3].mul_(1.03)
    return "expert", 3


def swapped_k_and_v(model):
    block, config = attention(model), model.config
    if hasattr(block, "kv_b_proj"):
        heads = block.kv_b_proj.weight.unflatten(0, (config.num_attention_heads, -1))
        heads.copy_(heads.roll(config.v_head_dim, 1))
    else:
        swap(block.k_proj.weight, block.v_proj.weight)
    return "attention", None


def qkv_not_interleaved(model):
    """The weights that Megatron would see if the parts were stacked, and not dealt out by head."""
    block, config = attention(model), model.config
    if hasattr(block, "kv_b_proj"):
        heads = block.kv_b_proj.weight.unflatten(0, (config.num_attention_heads, -1))
        parts = heads.split([config.qk_nope_head_dim, config.v_head_dim], 1)
        block.kv_b_proj.weight.copy_(torch.cat([part.flatten(0, 1) for part in parts]))
    else:
        weights, groups = [block.q_proj.weight, block.k_proj.weight, block.v_proj.weight], config.num_key_value_heads
        seen = torch.cat(weights).unflatten(0, (groups, -1)).split([len(weight) // groups for weight in weights], 1)
        for weight, part in zip(weights, seen, strict=True):
            weight.copy_(part.flatten(0, 1))
    return "attention", None


def square_transpose(model):
    weight = attention(model).o_proj.weight
    weight.copy_(weight.T.clone())
    return "attention", None


def swapped_norms(model):
    layer = model.model.layers[LAYER]
    swap(layer.input_layernorm.weight, layer.post_attention_layernorm.weight)
    return "attention_norm", None


def rolled_router(model):
    router(model).weight.copy_(router(model).weight.roll(1, 0))
    return "router", None


def wrong_router_bias(model):
    if hasattr(router(model), "bias"):
        router(model).bias[2] += 0.05
        return "router", None
    router(model).e_score_correction_bias[2] += 0.02
    return "routing", None


def swapped_layers(model):
    ours, next_one = (layer.state_dict().values() for layer in model.model.layers[LAYER : LAYER + 2])
    for a, b in zip(ours, next_one, strict=True):
        swap(a, b)
    return "attention_norm", None


def changed_rope_base(model):
    rope = model.config.rope_parameters
    model.config.rope_parameters = rope | {"rope_theta": 2 * rope["rope_theta"]}
    return "attention", None


EVERYWHERE = [
    swapped_gate_and_up,
    three_percent_too_large,
    swapped_k_and_v,
    qkv_not_interleaved,
    square_transpose,
    swapped_norms,
    swapped_layers,
    changed_rope_base,
]
WITH_EXPERTS = [swapped_experts, rolled_router]
WITH_ROUTER_BIAS = [wrong_router_bias]
