"""The files that other tools need beside the weights.

Megatron Bridge builds the model to export from run_config.yaml. Megatron-LM and ms-swift need only the saved arguments.
"""

from collections.abc import Mapping
from typing import Any

from reshard.formats.megatron.args.rope import YARN_DEFAULTS
from reshard.formats.megatron.args.run_config import RENAMED, RUN_CONFIG, YARN_PREFIXED

# Arguments that Bridge's providers have under the same name. They refuse any that they do not know.
_SHARED = """
    num_layers hidden_size ffn_hidden_size vocab_size make_vocab_size_divisible_by normalization hidden_dropout
    attention_dropout glu_linear_offset activation_func_clamp_value add_bias_linear add_qkv_bias mtp_num_layers
    num_attention_heads num_query_groups kv_channels qk_layernorm softmax_type softmax_scale window_size
    window_attn_skip_freq position_embedding_type rotary_base rotary_percent rope_scaling_factor apply_rope_fusion
    multi_latent_attention bf16 fp16 bias_dropout_fusion
    yarn_original_max_position_embeddings yarn_beta_fast yarn_beta_slow yarn_correction_range_round_to_int
    moe_layer_freq moe_ffn_hidden_size moe_shared_expert_intermediate_size moe_shared_expert_gate moe_grouped_gemm
    moe_router_topk moe_router_score_function moe_router_pre_softmax moe_router_enable_expert_bias moe_router_dtype
    moe_router_num_groups moe_router_group_topk moe_router_topk_scaling_factor
    tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size
    expert_model_parallel_size expert_tensor_parallel_size account_for_embedding_in_pipeline_split
    account_for_loss_in_pipeline_split pipeline_model_parallel_layout
""".split()  # noqa: SIM905
_LATENT = """
    q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim rope_type
    rotary_scaling_factor mscale mscale_all_dim original_max_position_embeddings beta_fast beta_slow
""".split()  # noqa: SIM905


def companion_files(args: Mapping[str, Any]) -> dict[str, bytes]:
    """Paths in the iteration's folder, and their contents."""
    if args.get("ckpt_format", "torch_dist") != "torch_dist":
        return {}  # Bridge reads no rank files
    state = not args.get("no_save_optim", True)  # Megatron-LM believes this file over the args
    document = {
        "model": _provider(args),
        "checkpoint": {"save_optim": state, "save_rng": False, "fully_parallel_save": False},
        "rng": {"data_parallel_random_init": False},
    }
    import yaml  # slow to import

    return {RUN_CONFIG: yaml.safe_dump(document).encode()}


def _provider(args: Mapping[str, Any]) -> dict[str, Any]:
    latent = args.get("multi_latent_attention")
    model = {name: args[name] for name in _SHARED if args.get(name) is not None}
    model |= {theirs: args[ours] for ours, theirs in RENAMED.items() if args.get(ours) is not None}
    if latent:
        model |= {name: args[name] for name in _LATENT if args.get(name) is not None}
        model["q_lora_rank"] = args.get("q_lora_rank")  # absent, it would be 512
    elif args.get("position_embedding_type") == "yarn":
        defaults = {f"yarn_{name}": YARN_DEFAULTS[name] for name in ("beta_fast", "beta_slow")}
        model = defaults | {"yarn_correction_range_round_to_int": True} | model
        model |= {f"yarn_{name}": args[name] for name in YARN_PREFIXED}
    if args.get("num_experts"):  # the default spec makes every layer alike
        block = "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec"
        model["transformer_layer_spec"] = {"_target_": block, "_partial_": True, "use_transformer_engine": True}
    gate = (
        "megatron.core.fusions.fused_bias_geglu.quick_gelu" if args.get("quick_geglu") else "torch.nn.functional.silu"
    )
    dtype = "bfloat16" if args.get("bf16") else "float16" if args.get("fp16") else "float32"
    provider = "mla_provider.MLAModelProvider" if latent else "gpt_provider.GPTModelProvider"
    return model | {
        "_target_": f"megatron.bridge.models.{provider}",
        "activation_func": {"_target_": gate, "_call_": False},
        "gated_linear_unit": True,
        "params_dtype": {"_target_": f"torch.{dtype}", "_call_": False},
        "share_embeddings_and_output_weights": not args["untie_embeddings_and_output_weights"],
        "should_pad_vocab": True,
    }
