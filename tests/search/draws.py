"""Seeded draws of Megatron-LM's architecture arguments, and of two layouts."""

import math
import random
from typing import NamedTuple

FORMATS = {"torch_dist": "megatron", "torch": "megatron-legacy"}
_OFF = {"add_bias_linear": "--disable-bias-linear", "bias_gelu_fusion": "--no-bias-gelu-fusion"}
PATTERNS = ("M-M*", "MEM*", "*-*-", "*E*E", "**--", "M*ME", "MM-*", "G-*-", "GE*E", "-*G-")


class Draw(NamedTuple):
    args: dict
    spec: str
    before: dict  # a layout
    after: dict
    saved_as: str
    converted_to: str
    optimizer: bool


def draw(seed, newest):
    """Megatron itself refuses a few of these."""
    rng = random.Random(seed)
    spec = rng.choice(["local", "te"])
    hybrid = newest and spec == "te" and rng.random() < 0.3

    def some(share, **args):
        return args if rng.random() < share else {}

    args = {"num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4, "kv_channels": 8}
    args |= {"max_position_embeddings": 24, "vocab_size": 100, "make_vocab_size_divisible_by": 16}
    args |= {"normalization": rng.choice(["LayerNorm", "RMSNorm"]), "add_bias_linear": rng.random() < 0.4}
    args |= {"position_embedding_type": rng.choice(["learned_absolute", "rope", "rope", "none"])}
    args |= rng.choice([{}, {"swiglu": True}, {"swiglu": True}, {"squared_relu": True}, {"quick_geglu": True}])
    args |= {"bias_gelu_fusion": "squared_relu" not in args and "quick_geglu" not in args}
    args |= some(0.5, untie_embeddings_and_output_weights=True) | some(0.3, add_qkv_bias=True)
    args |= some(0.4, qk_layernorm=True) | some(0.3 * (spec == "te"), apply_layernorm_1p=True)
    args |= some(0.15, apply_residual_connection_post_layernorm=True) | some(0.3, norm_epsilon=0.01)
    if rng.random() < 0.2 and not hybrid:
        args |= {"multi_latent_attention": True, "kv_lora_rank": 8, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4}
        args |= {"v_head_dim": 8, "position_embedding_type": "rope", "rope_type": rng.choice(["rope", "yarn"])}
        args |= some(0.7, q_lora_rank=12)
    else:
        args |= some(0.5, group_query_attention=True, num_query_groups=2) | some(0.15, attention_output_gate=True)
        args |= some(0.2, softmax_type=rng.choice(["learnable", "off-by-one"])) | some(0.2, window_size=(5, 0))
        if args["position_embedding_type"] == "rope":
            args |= some(0.3, rotary_percent=0.5) | some(0.2, rotary_interleaved=True) | some(0.5, rotary_base=50)
            args |= some(0.15 * (not hybrid), no_rope_freq=2) | some(0.15, use_rope_scaling=True)
    if hybrid:
        args |= {"hybrid_layer_pattern": rng.choice(PATTERNS), "mamba_num_groups": 2, "mamba_head_dim": 8}
        args |= {"mamba_state_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
        args |= {"linear_key_head_dim": 4, "linear_value_head_dim": 6, "linear_conv_kernel_dim": 3}
    if "E" in args["hybrid_layer_pattern"] if hybrid else rng.random() < 0.5:
        args |= {"num_experts": 4, "moe_ffn_hidden_size": 16, "moe_router_topk": 2}
        args |= some(0.3 * (not hybrid), moe_layer_freq=rng.choice([2, [0, 1, 1, 1], [1, 1, 1, 1]]))
        args |= some(0.3, moe_router_score_function="sigmoid", moe_router_enable_expert_bias=True)
        args |= some(0.3, moe_router_pre_softmax=True) | {"moe_grouped_gemm": spec == "te" and rng.random() < 0.6}
        if not args["add_bias_linear"]:
            args |= some(0.5, moe_shared_expert_intermediate_size=24, moe_shared_expert_gate=rng.random() < 0.5)
            args |= some(0.15 * (newest and spec == "te"), moe_latent_size=16)
        if newest and args["moe_grouped_gemm"] and args.get("swiglu"):
            args |= some(0.4, moe_mlp_glu_interleave_size=4)
    if args["position_embedding_type"] == "rope" and not hybrid and spec == "te":
        args |= some(0.2, mtp_num_layers=1)
    saved_as, converted_to = rng.choice([*FORMATS]), rng.choice([*FORMATS])
    optimizer = newest and converted_to == "torch_dist" and "moe_mlp_glu_interleave_size" not in args
    layouts = _layout(rng, args, saved_as), _layout(rng, args, converted_to)
    return Draw(args, spec, *layouts, saved_as, converted_to, optimizer and rng.random() < 0.7)


def _layout(rng, args, form):
    while True:
        layout = {"tp": rng.choice([1, 2]), "pp": rng.choice([1, 1, 2])}
        if layout["pp"] > 1 and "hybrid_layer_pattern" not in args:
            layout |= rng.choice([{}, {"vpp": 2}, {"first_stage_layers": 1}])
        if "num_experts" in args:
            layout |= {"ep": rng.choice([1, 2]), "etp": 1 if args["add_bias_linear"] else rng.choice([1, 2])}
        uneven = layout.get("ep", 1) > 1 and layout.get("etp", 1) > 1  # an exchange that gloo lacks
        if ranks(layout) <= 4 and not uneven and (form == "torch_dist" or layout.get("etp", 1) <= layout["tp"]):
            return layout


def ranks(layout):
    return layout["pp"] * math.lcm(layout["tp"], layout.get("ep", 1) * layout.get("etp", 1))


def layout_args(layout):
    names = {"tp": "tensor_model", "pp": "pipeline_model", "ep": "expert_model", "etp": "expert_tensor"}
    args = {f"{theirs}_parallel_size": layout[ours] for ours, theirs in names.items() if ours in layout}
    others = {"vpp": "num_virtual_stages_per_pipeline_rank", "first_stage_layers": "decoder_first_pipeline_num_layers"}
    return args | {theirs: layout[ours] for ours, theirs in others.items() if ours in layout}


def flags(args):
    words = []
    for name, value in args.items():
        flag = f"--{name.replace('_', '-')}"
        if name in _OFF or name == "moe_grouped_gemm":
            words += [] if value else [_OFF.get(name, "--no-moe-grouped-gemm")]
        elif isinstance(value, bool):
            words += [flag] * value
        else:
            words.append(f"{flag}={'5,0' if name == 'window_size' else str(value).replace(' ', '')}")
    if "hybrid_layer_pattern" in args:
        words += ["--spec", "megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"]
    return words
