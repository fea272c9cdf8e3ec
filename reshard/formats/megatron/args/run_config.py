"""The run_config.yaml of Megatron Bridge and of newer Megatron-LM."""

from typing import Any

from reshard.containers.documents import yaml_document
from reshard.containers.unpickle import fields
from reshard.errors import InputError
from reshard.formats.megatron.args.read import SIZED_BY_FLAG
from reshard.formats.megatron.settings import Settings

RUN_CONFIG = "run_config.yaml"
# Megatron-LM's argument, and the config field that holds it.
RENAMED = {
    "num_experts": "num_moe_experts",
    "norm_epsilon": "layernorm_epsilon",
    "max_position_embeddings": "seq_length",
    "use_rope_scaling": "rope_scaling",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
    "decoder_first_pipeline_num_layers": "num_layers_in_first_pipeline_stage",
    "decoder_last_pipeline_num_layers": "num_layers_in_last_pipeline_stage",
}
YARN_PREFIXED = ("rotary_scaling_factor", "mscale", "mscale_all_dim")


def run_config_args(text: bytes | bytearray, name: str) -> dict[str, Any]:
    """The model's settings under Megatron-LM's argument names, and `hf_model_id` where a base model is named."""
    document = fields(yaml_document(text, name))
    model = fields(document.get("model"))
    if not model:
        raise InputError(f"{name} has no model section. Copy the file again, or remove it and give --like.")
    # Latent attention reads its RoPE base from the inner config, so that one wins.
    args = {**model, **fields(model.get("transformer")), **fields(model.get("extra_checkpoint_metadata"))}
    args |= {ours: args[theirs] for ours, theirs in RENAMED.items() if theirs in args}
    if args.get("position_embedding_type") == "yarn" and not args.get("multi_latent_attention"):
        args |= {ours: args.get(f"yarn_{ours}") for ours in YARN_PREFIXED}
        if args["mscale"] is None or args["mscale_all_dim"] is None:
            args |= {"mscale": 1.0, "mscale_all_dim": 0.0}
    if "old_context_len" in args and "scale_factor" in args:  # how early Bridge releases spell llama3 scaling
        args |= {"use_rope_scaling": True, "rope_scaling_factor": args["scale_factor"]}
    if "share_embeddings_and_output_weights" in args:
        args["untie_embeddings_and_output_weights"] = not args["share_embeddings_and_output_weights"]
    return args | _activation(args) | _vocabulary(Settings(args), Settings(fields(document.get("tokenizer"))))


def _activation(args: dict[str, Any]) -> dict[str, bool]:
    if "activation_func" not in args:
        return {}
    function = fields(args["activation_func"]).get("_target_", args["activation_func"])
    gate = function.rpartition(".")[2] if isinstance(function, str) and args.get("gated_linear_unit") else ""
    return {"swiglu": gate == "silu", "quick_geglu": gate == "quick_gelu"}


def _vocabulary(model: Settings, tokenizer: Settings) -> dict[str, int]:
    """Megatron-LM gives the model its padded size, and keeps the true one with the tokenizer."""
    rows = model.count("vocab_size")
    if not rows or model.flag("should_pad_vocab"):
        return {}
    true = tokenizer.count("vocab_size") if tokenizer.count("padded_vocab_size") == rows else 0
    if (tokenizer.raw("tokenizer_type") or "") not in SIZED_BY_FLAG:
        true = 0
    return {"padded_vocab_size": rows, "vocab_size": true or rows}
