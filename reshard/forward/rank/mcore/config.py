"""megatron-core's TransformerConfig, from Megatron-LM's arguments and a layout."""

import re
import reprlib
from typing import Any

import torch
from megatron.core import ModelParallelConfig, __version__
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from reshard.errors import InputError
from reshard.forward.arguments import DEFAULTS, PATTERN, Args, is_gated, is_run_time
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
    "fp16": False,
}
_PLACES_LAYERS = re.compile("pipeline_s|_layout$")
_ACTIVATIONS = {"swiglu": torch.nn.functional.silu, "quick_geglu": quick_gelu, "squared_relu": squared_relu}
# GPTModel reads these from attributes that TransformerConfig does not declare, each with "yarn_" in front.
_YARN = ("rotary_scaling_factor", "mscale", "mscale_all_dim", *(name for name in DEFAULTS if name.startswith("yarn_")))
# Some releases lack these, which change what a model computes and none of its tensors' names or shapes.
_NEWER = """
    attn_logit_softcapping attention_latent_norm_epsilon activation_func_tanh_clamp_scale use_mup
    activation_func_tanh_clamp_scale_linear moe_mlp_glu_interleave_size moe_shared_expert_glu_interleave_size
    moe_shortcut_connection
"""


def require_settings(args: Args) -> None:
    """Refuse a setting that the installed release lacks. It would pass over it, and compute another model."""
    for name in _NEWER.split():
        # The latent norms' epsilon is saved as the others' where it was not set.
        is_set = args.get(name) not in (None, 0, args.get("norm_epsilon"))
        if is_set and name not in MLATransformerConfig.__dataclass_fields__:
            raise InputError(
                f"megatron-core {__version__} has no {name}, and this model needs it to be "
                f"{reprlib.repr(args[name])}. Install another release (0.21 or newer, which needs Python 3.12), or "
                "check the bytes alone."
            )


def configure(side: Side, layout: Layout, dtype: Any, engine: bool = False, grouped: bool = False) -> Any:
    """Megatron's config. One rank is tried first, since what it refuses there too is no fault of the layout."""
    require_settings(side.megatron_args)
    for tried in (Layout(), layout):
        try:
            config = _config(side.megatron_args, tried, dtype, engine, grouped)
        except (AssertionError, ValueError, TypeError, RuntimeError) as error:
            if tried == Layout():
                raise _model_refused(error) from error
            raise InputError(
                f"Megatron refuses this model at {layout}: {_reason(error)}. Choose another layout."
            ) from error
    return config


def build_refused(error: Exception, layout: Layout) -> InputError:
    """The refusal of a model whose config Megatron takes, and whose modules it cannot build."""
    if layout == Layout():
        return _model_refused(error)
    return InputError(
        f"megatron-core {__version__} cannot build this model at {layout}: {_reason(error)}. Choose another layout, "
        "try another release, or check the bytes alone."
    )


def _model_refused(error: Exception) -> InputError:
    return InputError(
        f"megatron-core {__version__} cannot build this model: {_reason(error)}. Try another release, or check the "
        "bytes alone."
    )


def _reason(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def parallel_sizes(layout: Layout) -> dict[str, int | None]:
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
    }


def _config(args: Args, layout: Layout, dtype: Any, engine: bool, grouped: bool) -> Any:
    kind = MLATransformerConfig if args.get("multi_latent_attention") else TransformerConfig
    fields = _model_fields(args, kind) | _RUN | parallel_sizes(layout)
    if args.get(PATTERN):  # which places the layers itself
        fields = {name: value for name, value in fields.items() if not _PLACES_LAYERS.search(name)}
        fields["is_hybrid_model"] = True
    else:
        fields |= _placing_fields(layout)
    fields |= {
        "gated_linear_unit": is_gated(args),
        "activation_func": _activation(args),
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "transformer_impl": "transformer_engine" if engine else "local",
        "moe_grouped_gemm": grouped,
        "use_cpu_initialization": not engine,
        "init_model_with_meta_device": engine,
    }
    if "dsa_kernel_backend" in kind.__dataclass_fields__:
        fields["dsa_kernel_backend"] = "none"
    config = kind(**fields)
    if args.get("position_embedding_type") == "yarn":
        for name in _YARN:
            setattr(config, f"yarn_{name.removeprefix('yarn_')}", args.get(name, DEFAULTS[name]))
    return config


def _placing_fields(layout: Layout) -> dict[str, Any]:
    """The fields that say which layers each pipeline stage has. MTP layers are built apart from the stages."""
    stages = None
    if layout.pipeline_layout:
        stages = "|".join(expand(layout.pipeline_layout)).replace("m", "")
    return {
        "num_layers_in_first_pipeline_stage": layout.first_stage_layers if layout.pp > 1 else None,
        "num_layers_in_last_pipeline_stage": layout.last_stage_layers if layout.pp > 1 else None,
        "account_for_embedding_in_pipeline_split": layout.count_embedding,
        "account_for_loss_in_pipeline_split": layout.count_loss,
        "pipeline_model_parallel_layout": stages,
    }


def _activation(args: Args) -> Any:
    for flag, function in _ACTIVATIONS.items():
        if args.get(flag):
            return function
    return torch.nn.functional.gelu


def _model_fields(args: Args, kind: Any) -> dict[str, Any]:
    """Every argument that the config has a field for, but for those on how a job is spread and scheduled."""
    known = kind.__dataclass_fields__.keys() - ModelParallelConfig.__dataclass_fields__.keys()
    named = {_RENAMED.get(name, name): value for name, value in args.items() if value is not None}
    fields = {name: value for name, value in named.items() if name in known}
    for name, value in fields.items():  # saved text must be one word, so that it names no file and no code
        if isinstance(value, str) and not is_run_time(name) and not re.fullmatch(r"[\w-]*", value):
            raise ValueError(f"its {name} cannot be {reprlib.repr(value)}")
    if kind is MLATransformerConfig:
        fields["q_lora_rank"] = args.get("q_lora_rank")  # here None is a setting, and not the default
    return fields
