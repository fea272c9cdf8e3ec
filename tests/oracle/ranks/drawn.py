"""Build megatron-core's GPTModel from Megatron-LM's arguments, as pretrain_gpt.py does. Load or draw its weights."""

import argparse
from pathlib import Path

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt import gpt_layer_specs as specs
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from tests.oracle.megatron_config import parallel_config
from tests.oracle.ranks import core, forward, stand_ins, weights

DEFAULTS = {
    **dict.fromkeys(("swiglu", "squared_relu", "quick_geglu", "group_query_attention", "qk_layernorm"), False),
    **dict.fromkeys(("untie_embeddings_and_output_weights", "use_rope_scaling", "apply_layernorm_1p"), False),
    "norm_epsilon": 1e-5,
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "num_experts": None,
    "q_lora_rank": None,
    "rotary_scaling_factor": 1.0,
    "mscale_all_dim": 0.0,
    "tokenizer_type": "NullTokenizer",
}
FUNCTIONS = {"swiglu": torch.nn.functional.silu, "quick_geglu": quick_gelu, "squared_relu": squared_relu}


def run(job):
    placed = parallel_config(**job["layout"])
    sizes = {name: value for name, value in placed.items() if name.endswith("_size")}
    parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    step = job["args"]["make_vocab_size_divisible_by"] * job["layout"]["tp"]
    args = DEFAULTS | job["args"] | sizes | {"padded_vocab_size": -(-job["args"]["vocab_size"] // step) * step}
    args |= {"decoder_first_pipeline_num_layers": job["layout"].get("first_stage_layers")}
    args |= {"transformer_impl": "local" if job["spec"] == "local" else "transformer_engine"}
    args = _saved_args(Path(job["source"])) if job["source"] else args
    stages = {f"model{n}": n for n in range(job["layout"].get("vpp", 0))} or {"model": None}
    chunks = {name: _build(args, placed, stage, job["spec"] == "te") for name, stage in stages.items()}
    if job["source"]:
        weights.poison(chunks.values())
        core.load(chunks, Path(job["source"]), "assume_ok_unexpected")
        weights.assert_overwritten(chunks.values())
    else:
        weights.randomise(list(chunks.values()))
    stand_ins.save_helpers()
    for form, path in job["outputs"].items():
        if form != "logits":
            core.save(chunks, args, path, "torch_dist" if form == "named" else form, {})
    if job["spec"] == "local":
        forward.write_logits(list(chunks.values()), job["ids"], job["outputs"]["logits"])


def _saved_args(run):
    (folder,) = run.glob("iter_*")
    if (folder / ".metadata").exists():
        return vars(dist_checkpointing.load_common_state_dict(str(folder))["args"])
    with torch.serialization.safe_globals([argparse.Namespace]):
        return vars(torch.load(min(folder.glob("mp_rank_*/*.pt")), weights_only=True)["args"])


def _build(args, placed, stage, engine):
    kind = MLATransformerConfig if args.get("multi_latent_attention") else TransformerConfig
    fields = {name: args[name] for name in kind.__dataclass_fields__ if name in args} | placed
    fields |= {
        "num_moe_experts": args["num_experts"],
        "layernorm_epsilon": args["norm_epsilon"],
        "layernorm_zero_centered_gamma": args["apply_layernorm_1p"],
        "num_query_groups": args["num_query_groups"] if args["group_query_attention"] else None,
        "gated_linear_unit": args["swiglu"] or args["quick_geglu"],
        "activation_func": next((f for flag, f in FUNCTIONS.items() if args[flag]), torch.nn.functional.gelu),
        "window_size": args.get("window_size") and tuple(args["window_size"]),
        **dict.fromkeys(("params_dtype", "pipeline_dtype"), torch.float32),
        "bf16": False,
        "use_cpu_initialization": True,
        "moe_token_dispatcher_type": "alltoall",
    }
    config = kind(**fields)
    given = {"qk_layernorm": config.qk_layernorm, "multi_latent_attention": config.multi_latent_attention}
    if config.num_moe_experts:
        spec = specs.get_gpt_decoder_block_spec(config, engine, config.normalization, vp_stage=stage)
    elif engine:
        spec = specs.get_gpt_layer_with_transformer_engine_spec(**given)
    else:
        spec = specs.get_gpt_layer_local_spec(**given, normalization=config.normalization)
    for layer in getattr(spec, "layer_specs", [spec]) if config.multi_latent_attention and not engine else ():
        layer.submodules.self_attention.submodules.core_attention = forward.LatentAttention
    return GPTModel(
        config,
        spec,
        args["padded_vocab_size"],
        args["max_position_embeddings"],
        parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        share_embeddings_and_output_weights=not args["untie_embeddings_and_output_weights"],
        position_embedding_type=args["position_embedding_type"],
        rotary_percent=args["rotary_percent"],
        rotary_base=args["rotary_base"],
        rope_scaling=args["use_rope_scaling"],
        mtp_block_spec=config.mtp_num_layers and specs.get_gpt_mtp_block_spec(config, spec, engine, vp_stage=stage),
        vp_stage=stage,
    )
