"""An architecture and a layout as Megatron-LM's arguments, and what those cannot say."""

from collections.abc import Iterator
from typing import Any

from reshard.blocks.megatron import all_held
from reshard.layout import Layout
from reshard.loaders import USUAL, Build
from reshard.model import Arch

# Megatron reads none of these. They are saved so that the checkpoint still describes its model.
MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_divisor": "logits_scaling",
}
# The flag for each activation but SiLU. Only Megatron Bridge's Gemma has the last, so its name is ours.
ACTIVATIONS = {"clamped_glu": "quick_geglu", "squared_relu": "squared_relu", "geglu": "geglu"}


def megatron_args(arch: Arch) -> dict[str, Any]:
    """Everything that decides shapes and mathematics, as plain values."""
    clamped, flag = arch.activation == "clamped_glu", ACTIVATIONS.get(arch.activation, "swiglu")
    args = {
        "num_layers": arch.layers,
        "hidden_size": arch.hidden,
        "ffn_hidden_size": arch.ffn,
        "max_position_embeddings": arch.max_positions,
        "vocab_size": arch.vocab,
        "untie_embeddings_and_output_weights": not arch.tied,
        "normalization": "RMSNorm",
        "norm_epsilon": arch.norm_eps,
        "swiglu": False,
        "quick_geglu": False,
        flag: True,
        "glu_linear_offset": float(clamped),
        "activation_func_clamp_value": arch.glu_limit,
        "add_bias_linear": arch.out_bias or arch.mlp_bias or arch.router_bias,
        "add_qkv_bias": arch.qkv_bias,
        "hidden_dropout": 0.0,  # Megatron's default is 0.1 for both
        "attention_dropout": 0.0,
    }
    for block in all_held(arch):
        args |= block.args()
    args.setdefault("num_experts", None)
    multipliers = {name: arch.get(field) for field, name in MULTIPLIERS.items() if arch.get(field) != 1}
    return args | {"mtp_num_layers": arch.mtp_layers or None} | multipliers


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


def untranslated(arch: Arch, build: Build = USUAL, stock: bool = True) -> list[str]:
    """One sentence for each setting that the loader would compute differently. `stock` if from Megatron's modules."""
    own = [*dict.fromkeys(gap for block in all_held(arch, build) for gap in block.loader_gaps())]
    return own + stock * [*computed_differently(arch, build), *rope_gaps(arch), *(g for _, g in without_flags(arch))]


def rope_gaps(arch: Arch) -> list[str]:
    return [*dict.fromkeys(gap for block in all_held(arch) for gap in block.rope_gaps())]


def without_flags(arch: Arch) -> list[tuple[str, str]]:
    return [*dict.fromkeys(gap for block in all_held(arch) for gap in block.without_flags())]


def computed_differently(arch: Arch, build: Build = USUAL) -> Iterator[str]:
    """What no Megatron job computes as the config says, RoPE aside."""
    for field, name in MULTIPLIERS.items():
        if getattr(arch, field) != 1:
            yield f"{name} is {getattr(arch, field)}, but Megatron has no such setting and will not apply it."
    if not arch.causal:
        yield "is_causal is off, so each token sees the later ones, but Megatron's GPT model always hides them."
    if arch.activation not in ("silu", "swish", *ACTIVATIONS):
        yield f"hidden_act is {arch.activation!r}, but Megatron-LM has no flag for that gate and will use SiLU."
    biases = [arch.qkv_bias, arch.out_bias, arch.mlp_bias] + [arch.router_bias] * bool(arch.moe_layers)
    if any(biases[1:]) and not all(biases):
        yield "Only some linear layers have a bias, but Megatron gives one to all of them, or to q, k and v alone."
    yield from dict.fromkeys(gap for block in all_held(arch, build) for gap in block.gaps())
