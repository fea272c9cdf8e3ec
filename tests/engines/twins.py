"""Tiny models of six more families that the engines can build.

Each config has the keys of its family's release, under the release's names, and the widths that the engines' kernels
insist on. transformers makes the tensors and names them, so nothing here comes from reshard's tables.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

_COMMON: dict[str, Any] = {
    "vocab_size": 256,
    "hidden_size": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 256,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROUTING: dict[str, Any] = {
    "n_routed_experts": 4,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
}
_SIGMOID_ROUTING: dict[str, Any] = {**_ROUTING, "scoring_func": "sigmoid", "n_group": 1, "topk_group": 1}
_STREAMS: dict[str, Any] = {"hc_eps": 1e-6, "hc_mult": 4, "hc_sinkhorn_iters": 20, "swiglu_limit": 10.0}
_YARN: dict[str, Any] = {
    "type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
_PATCHES: dict[str, Any] = {"patch_size": 2, "spatial_merge_size": 2, "temporal_patch_size": 2}

_DEEPSEEK_V4 = {
    **_COMMON,
    **_ROUTING,
    **_STREAMS,
    "architectures": ["DeepseekV4ForCausalLM"],
    "attention_bias": False,
    "num_hidden_layers": 3,
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 0,
    "compress_ratios": [0, 4, 128],
    "compress_rope_theta": 160000,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_head_dim": 128,
    "index_n_heads": 4,
    "index_topk": 512,
    "sliding_window": 128,
    "n_shared_experts": 1,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "rope_scaling": _YARN,
}
_GLM5_NEXT = {
    "architectures": ["Glm5NextForConditionalGeneration"],
    "image_token_id": 250,
    "video_token_id": 251,
    "text_config": {
        **_COMMON,
        **_SIGMOID_ROUTING,
        **_STREAMS,
        "model_type": "glm5_next_text",
        "pad_token_id": 0,
        "attention_bias": False,
        "num_hidden_layers": 4,
        "num_nextn_predict_layers": 0,
        "layer_types": ["linear_attention"] * 3 + ["deepseek_sparse_attention"],
        "indexer_types": ["full"] * 4,
        "first_k_dense_replace": 1,
        "mlp_layer_types": ["dense"] + ["sparse"] * 3,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 0,
        "q_lora_rank": 128,
        "kv_lora_rank": 512,
        "qk_head_dim": 256,
        "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0,
        "v_head_dim": 256,
        "index_head_dim": 128,
        "index_n_heads": 4,
        "index_topk": 2048,
        "index_kpool": 4,
        "index_kpool_always_select_tail": True,
        "index_kpool_compress": True,
        "index_share_for_mtp_iteration": True,
        "indexer_rope_interleave": True,
        "linear_attn_config": {
            "gate_lower_bound": -5.0,
            "head_dim": 128,
            "num_heads": 2,
            "short_conv_kernel_size": 4,
            "kda_layers": [0, 1, 2],
            "full_attn_layers": [3],
        },
        "mhc": True,
        "mla_use_nope": True,
        "moe_router_dtype": "float32",
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "rms_norm_eps": 1e-5,
    },
    "vision_config": {
        **_PATCHES,
        "model_type": "glm5_next_vision",
        "depth": 1,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 1,
        "out_hidden_size": 128,
        "projection_intermediate_size": 128,
        "swiglu_limit": 10.0,
    },
}
_KIMI_K25 = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "media_placeholder_token_id": 250,
    "pad_token_id": 0,
    "use_unified_vision_chunk": True,
    "text_config": {
        **_COMMON,
        **_SIGMOID_ROUTING,
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "kimi_k2",
        "attention_bias": False,
        "num_hidden_layers": 2,
        "num_nextn_predict_layers": 0,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 128,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.827,
        "rms_norm_eps": 1e-5,
        "rope_theta": 50000.0,
        "rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    # transformers does not read the release's names for the tower's sizes, so both are here.
    "projection_hidden_size": 64,
    "vision_config": {
        "patch_size": 2,
        "merge_kernel_size": [2, 2],
        "merge_type": "sd2_tpool",
        "mm_projector_type": "patchmerger",
        "mm_hidden_size": 64,
        "text_hidden_size": 128,
        "init_pos_emb_height": 4,
        "init_pos_emb_width": 4,
        "vt_hidden_size": 64,
        "vt_intermediate_size": 128,
        "vt_num_attention_heads": 1,
        "vt_num_hidden_layers": 1,
        "pos_emb_height": 4,
        "pos_emb_width": 4,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
    },
}
_MIMO_V2_FLASH = {
    **_COMMON,
    **_SIGMOID_ROUTING,
    "architectures": ["MiMoV2FlashForCausalLM"],
    "attention_bias": False,
    "num_hidden_layers": 3,
    "hybrid_layer_pattern": [0, 1, 1],
    "moe_layer_freq": [0, 1, 1],
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 192,
    "v_head_dim": 128,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 2,
    "swa_head_dim": 192,
    "swa_v_head_dim": 128,
    "sliding_window": 128,
    "sliding_window_size": 128,
    "attention_chunk_size": 128,
    "add_swa_attention_sink_bias": True,
    "add_full_attention_sink_bias": False,
    "attention_value_scale": 0.707,
    "n_shared_experts": None,
    "routed_scaling_factor": None,
    "layernorm_epsilon": 1e-5,
    "rope_theta": 5000000,
    "swa_rope_theta": 10000,
    "partial_rotary_factor": 0.334,
}
_PATCH_MERGE = {"image_token_compression_method": "patch_merge", "spatial_merge_size": 2, "temporal_patch_size": 2}
_MINIMAX_M3_VL = {
    "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
    "image_token_index": 250,
    "video_token_index": 251,
    "projector_hidden_size": 128,
    "img_token_compression_config": _PATCH_MERGE,
    "text_config": {
        **_COMMON,
        "hidden_act": "swigluoai",
        "num_hidden_layers": 2,
        "moe_layer_freq": [0, 1],
        "sparse_attention_config": {
            "use_sparse_attention": True,
            "sparse_attention_freq": [0, 1],
            "sparse_disable_index_value": [0, 1],
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 128,
            "sparse_block_size": 128,
            "sparse_topk_blocks": 16,
            "sparse_init_block": 0,
            "sparse_local_block": 1,
            "sparse_score_type": "max",
        },
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rotary_dim": 64,
        "partial_rotary_factor": 0.5,
        "rope_theta": 5000000,
        "use_qk_norm": True,
        "qk_norm_type": "per_head",
        "use_gemma_norm": True,
        "attention_output_gate": False,
        "dense_intermediate_size": 256,
        "intermediate_size": 128,
        "shared_intermediate_size": 128,
        "num_local_experts": 4,
        "n_shared_experts": 1,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "routed_scaling_factor": 2.0,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "rms_norm_eps": 1e-6,
    },
    "vision_config": {
        "model_type": "clip_vision_model",
        "patch_size": 2,
        "image_size": 8,
        "num_channels": 3,
        "img_token_compression_config": _PATCH_MERGE,
        "position_embedding_type": "rope",
        "rope_mode": "3d",
        "rope_theta": 10000.0,
        "vision_segment_max_frames": 4,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "num_hidden_layers": 1,
        "hidden_size": 80,
        "intermediate_size": 128,
        "num_attention_heads": 1,
    },
}
_QWEN4_EXP: dict[str, Any] = {
    "architectures": ["Qwen4ExpForConditionalGeneration"],
    "language_model_only": False,
    "image_token_id": 250,
    "video_token_id": 251,
    "vision_start_token_id": 252,
    "vision_end_token_id": 253,
    "text_config": {
        **_COMMON,
        "model_type": "qwen4_exp_text",
        "attention_bias": False,
        "num_hidden_layers": 4,
        "full_attention_interval": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "hc_count": 4,
        "hc_lowrank": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "indexer_head_dim": 128,
        "indexer_kv_heads": 1,
        "indexer_n_heads": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 3,
        "mamba_ssm_dtype": "float32",
        "output_gate_type": "sigmoid",
        "num_experts": 4,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "ple_layer_ids": [2],
        "ple_embed_dim": 128,
        "ple_conv_kernel_size": 4,
        "heads_per_ngram": 2,
        "ngram_size": 3,
        "ngram_vocab_size_base": 100,
        "make_ngram_vocab_size_divisible_by": 128,
        "split_ngram_parts": 4,
        "rms_norm_eps": 1e-6,
        "partial_rotary_factor": 0.25,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    },
    "vision_config": {
        **_PATCHES,
        "model_type": "qwen4_exp",
        "deepstack_visual_indexes": [],
        "depth": 1,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 1,
        "num_position_embeddings": 16,
        "out_hidden_size": 128,
    },
}
_QWEN4_MOE = _QWEN4_EXP | {
    "architectures": ["Qwen4MoeForConditionalGeneration"],
    "text_config": _QWEN4_EXP["text_config"] | {"model_type": "qwen4_moe_text"},
    "vision_config": _QWEN4_EXP["vision_config"] | {"model_type": "qwen4_moe_vision"},
}
_QWEN4_OPTIONS = {"vllm": {"dtype": "bfloat16", "engram_config": {"cpu_offload": False}}}  # no pinned memory here
CONFIGS: dict[str, dict[str, Any]] = {
    "deepseek_v4": _DEEPSEEK_V4,
    "glm5_next": _GLM5_NEXT,
    "kimi_k25": _KIMI_K25,
    "mimo_v2_flash": _MIMO_V2_FLASH,
    "minimax_m3_vl": _MINIMAX_M3_VL,
    "qwen4_exp": _QWEN4_EXP,
    "qwen4_moe": _QWEN4_MOE,
}
# What an engine must be told, by family and engine.
OPTIONS: dict[str, dict[str, dict[str, Any]]] = {
    "qwen4_exp": _QWEN4_OPTIONS,
    "qwen4_moe": _QWEN4_OPTIONS,
    # The release has a config class of its own. SGLang cannot read the RoPE settings that transformers' class adds.
    "mimo_v2_flash": {"sglang": {"json_model_override_args": '{"rope_parameters": {"rope_type": "default"}}'}},
}
# transformers undoes its own renaming as it saves, but for these does not get back to the release's names.
_RELEASE_NAMES = {
    "deepseek_v4": {
        r"^model\.": "",
        r"^embed_tokens\.": "embed.",
        r"^hc_head\.hc_": "hc_head_",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    },
    "kimi_k25": {
        r"^language_model\.model\.blocks\.": "language_model.model.layers.",
        r"^model\.mm_projector\.": "mm_projector.",
        r"\.encoder\.patch_embed\.": ".patch_embed.",
    },
}


def save(folder: Path, family: str) -> Path:
    config = {"model_type": family, "dtype": "bfloat16", "tie_word_embeddings": False, **CONFIGS[family]}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    auto: Any = transformers.AutoModelForCausalLM
    if "vision_config" in config:
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.from_pretrained(folder))
    _randomise(model)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))  # transformers saved its own keys over the release's

    tensors = load_file(folder / "model.safetensors")
    for pattern, replacement in _RELEASE_NAMES.get(family, {}).items():
        tensors = {re.sub(pattern, replacement, key): tensor for key, tensor in tensors.items()}
    if family.startswith("qwen4_"):  # the release fuses its experts, as transformers does in memory
        tensors = {key: tensor for key, tensor in tensors.items() if ".experts." not in key}
        tensors |= {key: tensor for key, tensor in model.state_dict().items() if ".experts." in key}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _randomise(model: torch.nn.Module) -> None:
    """Norms and biases start as constants, which would hide one that is loaded in another's place."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # each token's experts
            tensor.copy_(torch.rand(len(tensor), _ROUTING["n_routed_experts"]).topk(tensor.shape[1]).indices)
        elif tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor) / 16)
