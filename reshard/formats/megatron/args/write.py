"""An architecture and a layout as Megatron-LM's arguments, and what those cannot say."""

import math
from collections.abc import Iterator
from typing import Any

from reshard.formats.megatron.args.rope import rope_args, rope_gaps, rope_without_flags
from reshard.layout import Layout
from reshard.model import Arch

# Megatron reads none of these. They are saved so that the checkpoint still describes its model.
MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_divisor": "logits_scaling",
}
LATENT_NORM_EPS = 1e-6  # transformers keeps the latent norms at this, whatever the model's other norms use


def megatron_args(arch: Arch) -> dict[str, Any]:
    """Everything that decides shapes and mathematics, as plain values."""
    clamped = arch.activation == "clamped_glu"
    return {
        "num_layers": arch.layers,
        "hidden_size": arch.hidden,
        "ffn_hidden_size": arch.ffn,
        "max_position_embeddings": arch.max_positions,
        "vocab_size": arch.vocab,
        "untie_embeddings_and_output_weights": not arch.tied,
        "normalization": "RMSNorm",
        "norm_epsilon": arch.norm_eps,
        "swiglu": not clamped,
        "quick_geglu": clamped,
        "glu_linear_offset": float(clamped),
        "activation_func_clamp_value": arch.glu_limit if clamped else None,
        "add_bias_linear": arch.out_bias or arch.mlp_bias or arch.router_bias,
        "add_qkv_bias": arch.qkv_bias,
        "hidden_dropout": 0.0,  # Megatron's default is 0.1 for both
        "attention_dropout": 0.0,
        **_attention_args(arch),
        **rope_args(arch),
        **(_moe_args(arch) if arch.moe_layers else {"num_experts": None}),
        "mtp_num_layers": arch.mtp_layers or None,
        **{name: getattr(arch, field) for field, name in MULTIPLIERS.items() if getattr(arch, field) != 1},
    }


def layout_args(layout: Layout) -> dict[str, Any]:
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
        "decoder_first_pipeline_num_layers": layout.first_stage_layers,
        "decoder_last_pipeline_num_layers": layout.last_stage_layers,
        "account_for_embedding_in_pipeline_split": layout.count_embedding,
        "account_for_loss_in_pipeline_split": layout.count_loss,
        "pipeline_model_parallel_layout": layout.pipeline_layout,
    }


def untranslated(arch: Arch) -> list[str]:
    """One sentence for each setting that stock Megatron would compute differently."""
    return [*computed_differently(arch), *rope_gaps(arch), *(gap for _, gap in without_flags(arch))]


def computed_differently(arch: Arch) -> list[str]:
    """What no Megatron job computes as the config says, RoPE aside."""
    return [*_block_gaps(arch), *(_router_gaps(arch) if arch.moe_layers else ())]


def without_flags(arch: Arch) -> Iterator[tuple[str, str]]:
    """What megatron-core has a setting for, and Megatron-LM's command line cannot say: the setting, and a sentence."""
    scale = arch.attention_scale
    if scale is not None and not math.isclose(scale, (arch.head_dim + arch.rope_dim) ** -0.5):
        yield (
            "softmax_scale",
            f"The attention scale is {scale}, but Megatron-LM has no flag for it: set "
            "TransformerConfig.softmax_scale in code.",
        )
    if arch.kv_rank and not arch.q_rank:
        yield (
            "q_lora_rank",
            "q_lora_rank is null, and megatron-core 0.21 then puts a norm before the query projection that the model "
            "lacks: use 0.16, or a layer spec without that norm.",
        )
    yield from rope_without_flags(arch)


def _attention_args(arch: Arch) -> dict[str, Any]:
    marks = [int(layer in arch.window_layers) for layer in range(arch.layers)]
    args = {
        "num_attention_heads": arch.heads,
        "group_query_attention": arch.kv_heads != arch.heads,
        "num_query_groups": arch.kv_heads,
        "kv_channels": arch.v_dim if arch.kv_rank else arch.head_dim,
        "qk_layernorm": arch.qk_norm or arch.kv_rank > 0,
        "softmax_type": "learnable" if arch.sinks else "vanilla",
        "softmax_scale": arch.attention_scale,
        # Hugging Face counts the token itself in the window, and Megatron does not.
        "window_size": (arch.window - 1, 0) if arch.window and any(marks) else None,
        "window_attn_skip_freq": marks if arch.window and any(marks) and not all(marks) else None,
        "multi_latent_attention": arch.kv_rank > 0,
    }
    if not arch.kv_rank:
        return args
    return args | {
        "q_lora_rank": arch.q_rank or None,
        "kv_lora_rank": arch.kv_rank,
        "qk_head_dim": arch.head_dim,
        "qk_pos_emb_head_dim": arch.rope_dim,
        "v_head_dim": arch.v_dim,
    }


def _moe_args(arch: Arch) -> dict[str, Any]:
    marks = [int(layer in arch.moe_layers) for layer in range(arch.layers)]
    return {
        "num_experts": arch.experts,
        "moe_layer_freq": 1 if all(marks) else marks,  # any list makes Megatron ask for per-layer keys
        "moe_ffn_hidden_size": arch.expert_ffn,
        "moe_shared_expert_intermediate_size": arch.shared_ffn or None,
        "moe_shared_expert_gate": arch.shared_gate,
        "moe_router_topk": arch.top_k,
        "moe_router_score_function": arch.scoring,
        "moe_router_pre_softmax": arch.scoring == "softmax" and not arch.normalise_top_k,
        "moe_router_enable_expert_bias": arch.score_bias,
        "moe_router_num_groups": arch.groups if arch.groups > 1 else None,
        "moe_router_group_topk": arch.top_groups if arch.groups > 1 else None,
        "moe_router_topk_scaling_factor": arch.routed_scale if arch.routed_scale != 1 else None,
        "moe_router_dtype": "fp32" if arch.score_bias else None,  # bf16 cannot tell the biased scores apart
        **({"bias_dropout_fusion": False} if arch.mlp_bias else {}),  # grouped experts with biases refuse it
    }


def _block_gaps(arch: Arch) -> Iterator[str]:
    for field, name in MULTIPLIERS.items():
        if getattr(arch, field) != 1:
            yield f"{name} is {getattr(arch, field)}, but Megatron has no such setting and will not apply it."
    if not arch.causal:
        yield "is_causal is off, so each token sees the later ones, but Megatron's GPT model always hides them."
    if arch.activation not in ("silu", "swish", "clamped_glu"):
        yield f"hidden_act is {arch.activation!r}, but Megatron-LM has no flag for that gate and will use SiLU."
    if arch.kv_rank and arch.norm_eps != LATENT_NORM_EPS:
        yield (
            f"rms_norm_eps is {arch.norm_eps}, which Megatron also gives the latent norms, where transformers "
            f"uses {LATENT_NORM_EPS}."
        )
    biases = [arch.qkv_bias, arch.out_bias, arch.mlp_bias] + [arch.router_bias] * bool(arch.moe_layers)
    if any(biases[1:]) and not all(biases):
        yield "Only some linear layers have a bias, but Megatron gives one to all of them, or to q, k and v alone."


def _router_gaps(arch: Arch) -> Iterator[str]:
    if arch.scoring == "sigmoid" and arch.normalise_top_k != (arch.top_k > 1):
        yield (
            f"norm_topk_prob is {str(arch.normalise_top_k).lower()}, but Megatron normalises sigmoid scores exactly "
            "when a token has more than one expert."
        )
    if arch.scoring == "softmax" and arch.top_k == 1 and arch.normalise_top_k:
        yield "Each token has one expert with a weight of 1, which Megatron's softmax router refuses."
    if arch.scoring == "softmax" and arch.score_bias:
        yield "The router adds a bias to softmax scores, which Megatron does for sigmoid scores only."
    ours, theirs = 2 if arch.score_bias else 1, arch.top_k // arch.top_groups
    if arch.top_groups < arch.groups and ours != theirs:
        yield (
            f"The model ranks a group of experts by its best {ours}, but Megatron by its best {theirs} "
            "(num_experts_per_tok // topk_group), so some tokens will go to other experts."
        )
