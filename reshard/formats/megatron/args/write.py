"""An architecture and a layout as Megatron-LM's arguments."""

from typing import Any

from reshard.blocks.megatron import all_held
from reshard.layout import Layout
from reshard.model import Arch

# The flag for each activation but SiLU. Only Megatron Bridge's Gemma has the last, so its name is ours.
ACTIVATIONS = {
    "clamped_glu": "quick_geglu",
    "quick_gelu": "quick_geglu",
    "squared_relu": "squared_relu",
    "geglu": "geglu",
}


def megatron_args(arch: Arch) -> dict[str, Any]:
    """Everything that decides shapes and mathematics, as plain values. mup.py adds the constant factors."""
    clamped = arch.activation == "clamped_glu"
    flag = ACTIVATIONS.get(arch.activation, "swiglu")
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
    return args | {"mtp_num_layers": arch.mtp_layers or None}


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
