"""What the check knows of Megatron-LM's arguments, apart from the converter's tables."""

import fnmatch
import re
from collections.abc import Mapping
from typing import Any

Args = Mapping[str, Any]
PATTERN = "hybrid_layer_pattern"
DROPS_STATES = "ckpt_drop_redundant_extra_state"
UNTIED = "untie_embeddings_and_output_weights"

# Megatron's defaults, where they are not off.
DEFAULTS: dict[str, Any] = {
    "add_bias_linear": True,
    "beta_fast": 32,
    "beta_slow": 1.0,
    "moe_layer_freq": 1,
    "moe_router_score_function": "softmax",
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    "mup_attn_scale_power": 1.0,
    "mup_embedding_mult": 1.0,
    "mup_output_mult": 1.0,
    "norm_epsilon": 1e-5,
    "normalization": "LayerNorm",
    "original_max_position_embeddings": 4096,
    "position_embedding_type": "learned_absolute",
    "rope_scaling_factor": 8.0,
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "rotary_scaling_factor": 1.0,
    "softmax_type": "vanilla",
    "yarn_beta_fast": 32,
    "yarn_beta_slow": 1.0,
    "yarn_correction_range_round_to_int": True,
    "yarn_original_max_position_embeddings": 4096,
}
# What Megatron's code fixes of Llama 3's RoPE scaling, under transformers' names.
LLAMA3_CONSTANTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
KDA_GATES = ("kda_safe_gate", "kda_lower_bound", "kda_two_stage_gates")

_RUN_TIME_PATTERNS = """
    *_parallel_size *pipeline* *_cp_* cp_comm_type gtp_* *nccl* *_overlap *_comm_stream symmetric_ar_type ckpt_format
    vocab_size padded_vocab_size *_divisible_by *_impl *_backend* *_fusion* *fused* *_fuser *grouped_gemm* moe_*grouped*
    *cuda_graph* *recompute* *offload* persist_layer_norm memory_efficient_* *_invariant_* mlp_chunks_* use_te_* flash_*
    *inference* cache_mla_latents distribute_saved_* *_dispatcher_* *deepep* *hybridep* moe_paged_* moe_*pad* test_mode
    *_mem_eff_path *_dtype *bf16* fp16 *fp8* *fp4* *kitchen* fp32_residual_connection *_quantization quant_recipe
    apply_query_key_layer_scaling *_dropout *init_method* *_loss* qk_clip* *_capacity_factor moe_token_drop* *_replay
    *_jitter_eps moe_router_force_* *_load_balance *_logg* *hybrid_override_pattern is_hybrid_model spec
    sequence_parallel
"""
_RUN_TIME = re.compile("|".join(fnmatch.translate(pattern) for pattern in _RUN_TIME_PATTERNS.split()))


def is_run_time(name: str) -> bool:
    """Whether an argument says how a job ran and trained, which the check decides for itself.

    Any other field of TransformerConfig runs as it was saved.
    """
    return _RUN_TIME.match(name) is not None


def is_gated(args: Args) -> bool:
    return bool(args.get("swiglu") or args.get("quick_geglu"))


def table_rows(args: Args) -> int:
    """The rows of the embedding, with the padding that the run gave it."""
    return int(max(args.get("padded_vocab_size") or 0, args["vocab_size"]))
