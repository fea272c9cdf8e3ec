"""megatron-core's TransformerConfig, from Megatron-LM's arguments and a layout."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from megatron.core import __version__
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from reshard.errors import InputError
from reshard.forward.request import Side
from reshard.layout import Layout, expand

_RENAMED = {"num_experts": "num_moe_experts", "norm_epsilon": "layernorm_epsilon"}
# How to run, which changes neither the keys nor the mathematics.
_RUN = {
    "perform_initialization": False,
    "mtp_num_layers": None,
    "sequence_parallel": False,
    "apply_rope_fusion": False,
    "attention_softmax_in_fp32": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_load_balancing_type": "none",
    "fp16": False,
}
# GPTModel reads YaRN's settings from attributes that TransformerConfig does not declare: (argument, default).
_YARN = {
    "yarn_rotary_scaling_factor": ("rotary_scaling_factor", 1.0),
    "yarn_original_max_position_embeddings": ("yarn_original_max_position_embeddings", 4096),
    "yarn_beta_fast": ("yarn_beta_fast", 32.0),
    "yarn_beta_slow": ("yarn_beta_slow", 1.0),
    "yarn_mscale": ("mscale", 1.0),
    "yarn_mscale_all_dim": ("mscale_all_dim", 0.0),
    "yarn_correction_range_round_to_int": ("yarn_correction_range_round_to_int", True),
}


def configure(side: Side, layout: Layout, dtype: Any, engine: bool = False, grouped: bool = False) -> Any:
    """Megatron's config. What it refuses on one rank too is no fault of the layout."""
    for tried in (Layout(), layout):
        try:
            config = _config(side.megatron_args, tried, dtype, engine, grouped)
        except (AssertionError, ValueError) as error:
            raise refusal(error, tried, True) from error
    return config


def refusal(error: Exception, layout: Layout, by_layout: bool = False) -> InputError:
    reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    if layout != Layout() and (by_layout or "divisible" in reason):
        return InputError(f"Megatron refuses this model at {layout}: {reason}. Choose another layout.")
    return InputError(
        f"megatron-core {__version__} cannot build this model: {reason}. Try another release, or check the bytes alone."
    )


def parallel_sizes(layout: Layout) -> dict[str, int | None]:
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
    }


def _config(args: Mapping[str, Any], layout: Layout, dtype: Any, engine: bool, grouped: bool) -> Any:
    kind = MLATransformerConfig if args.get("multi_latent_attention") else TransformerConfig
    known = {field.name for field in dataclasses.fields(kind)}
    renamed = {_RENAMED.get(name, name): value for name, value in args.items()}
    fields = {name: value for name, value in renamed.items() if name in known and value is not None}
    if kind is MLATransformerConfig:
        fields["q_lora_rank"] = args.get("q_lora_rank")  # here None is a setting, and not the default
    if not args.get("group_query_attention"):
        fields.pop("num_query_groups", None)
    if "window_size" in fields:
        fields["window_size"] = tuple(fields["window_size"])
    stages = layout.pipeline_layout and "|".join(expand(layout.pipeline_layout)).replace("m", "")
    fields |= _RUN | parallel_sizes(layout)
    fields |= {
        "num_layers_in_first_pipeline_stage": layout.first_stage_layers if layout.pp > 1 else None,
        "num_layers_in_last_pipeline_stage": layout.last_stage_layers if layout.pp > 1 else None,
        "account_for_embedding_in_pipeline_split": layout.count_embedding,
        "account_for_loss_in_pipeline_split": layout.count_loss,
        "pipeline_model_parallel_layout": stages,
        "gated_linear_unit": bool(args.get("swiglu") or args.get("quick_geglu")),
        "activation_func": quick_gelu if args.get("quick_geglu") else torch.nn.functional.silu,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "transformer_impl": "transformer_engine" if engine else "local",
        "moe_grouped_gemm": grouped,
        "use_cpu_initialization": not engine,
        "init_model_with_meta_device": engine,
    }
    config = kind(**fields)
    if args.get("position_embedding_type") == "yarn":
        for attribute, (name, default) in _YARN.items():
            setattr(config, attribute, args.get(name, default))
    return config
