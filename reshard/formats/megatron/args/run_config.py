"""The run_config.yaml of Megatron Bridge and of newer Megatron-LM. Bridge builds the model to export from it."""

from collections.abc import Mapping
from typing import Any

from reshard.blocks.gqa.megatron import YARN_PREFIXED
from reshard.blocks.megatron import kinds
from reshard.blocks.saved_args import SavedArgs
from reshard.containers.documents import read_yaml
from reshard.containers.unpickle import fields
from reshard.errors import InputError
from reshard.formats.megatron.args import mup, repeated_mtp, table
from reshard.formats.megatron.args.read import SIZED_BY_FLAG
from reshard.storage import FileInfo, Reader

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
_CONVERTED = """
    tensor_model_parallel_size pipeline_model_parallel_size virtual_pipeline_model_parallel_size
    expert_model_parallel_size expert_tensor_parallel_size decoder_first_pipeline_num_layers
    decoder_last_pipeline_num_layers account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split
    pipeline_model_parallel_layout hybrid_layer_pattern mtp_num_layers make_vocab_size_divisible_by bf16 fp16
    transformer_impl moe_grouped_gemm
"""
PER_DP_RANK = "data_parallel_random_init"
_OF_THE_RUN = ("train", "validation", "scheduler", "dataset", "rng")  # sections that no layout changes
_FOLLOW_TP = ("_num_weight_shards", "_num_sequence_shards")


def read_run_config(store: Reader, files: Mapping[str, FileInfo]) -> dict[str, Any]:
    return fields(read_yaml(store, RUN_CONFIG, files[RUN_CONFIG]))


def run_config_args(document: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The model's settings under Megatron-LM's argument names, and `hf_model_id` where a base model is named."""
    model = fields(document.get("model"))
    if not model:
        raise InputError(f"{name} has no model section. Copy the file again, or remove it and give --like.")
    # Latent attention reads its RoPE base from the inner config, so that one wins.
    args = {**model, **fields(model.get("transformer")), **fields(model.get("extra_checkpoint_metadata"))}
    if model.get("_target_") is not None:
        args["_target_"] = model["_target_"]
    args |= {argument: args[field] for argument, field in RENAMED.items() if field in args}
    if args.get("position_embedding_type") == "yarn" and not args.get("multi_latent_attention"):
        args |= {argument: args.get(f"yarn_{argument}") for argument in YARN_PREFIXED}
        if args["mscale"] is None or args["mscale_all_dim"] is None:
            args |= {"mscale": 1.0, "mscale_all_dim": 0.0}
    if "old_context_len" in args and "scale_factor" in args:  # how early Bridge releases spell llama3 scaling
        args |= {"use_rope_scaling": True, "rope_scaling_factor": args["scale_factor"]}
    if "share_embeddings_and_output_weights" in args:
        args["untie_embeddings_and_output_weights"] = not args["share_embeddings_and_output_weights"]
    for kind in kinds():
        args |= kind.from_provider(args)
    tokenizer = fields(document.get("tokenizer"))
    return args | _activation(args) | _vocabulary(SavedArgs(args), SavedArgs(tokenizer))


def class_name(value: Any) -> str:
    """The bare name of a class or a function, from its dotted name or from the section that has that."""
    return str(fields(value).get("_target_", value)).rpartition(".")[2]


def _activation(args: dict[str, Any]) -> dict[str, bool]:
    """The flags that stand for the model's activation function."""
    if "activation_func" not in args:
        return {}
    function = class_name(args["activation_func"])
    gated = bool(args.get("gated_linear_unit"))
    flags = {"swiglu": gated and function == "silu", "quick_geglu": gated and function == "quick_gelu"}
    if gated and function == "fast_gelu":
        flags["geglu"] = True
    if not gated and function == "squared_relu":
        flags["squared_relu"] = True
    return flags


def _vocabulary(model: SavedArgs, tokenizer: SavedArgs) -> dict[str, int]:
    """The padded and the true size. Megatron-LM gives the model the first, and keeps the second with the tokenizer."""
    rows = model.count("vocab_size")
    if not rows or model.flag("should_pad_vocab"):
        return {}
    vocab = rows
    sized_by_flag = (tokenizer.raw("tokenizer_type") or "") in SIZED_BY_FLAG
    if tokenizer.count("padded_vocab_size") == rows and sized_by_flag:
        vocab = tokenizer.count("vocab_size") or rows
    return {"padded_vocab_size": rows, "vocab_size": vocab}


def run_config_file(args: Mapping[str, Any], resumed: Mapping[str, Any] | None = None) -> dict[str, bytes]:
    """The run_config.yaml for a target with these arguments, by its path in the iteration's folder, or nothing.

    `resumed` is the source's, if its run is to go on.
    """
    if args.get("ckpt_format", "torch_dist") != "torch_dist":
        return {}  # Bridge reads no rank files
    document = {"model": _provider(args), "checkpoint": _saved(args), "rng": {PER_DP_RANK: bool(args.get(PER_DP_RANK))}}
    for name in _OF_THE_RUN:
        if section := fields(fields(resumed).get(name)):
            document[name] = document.get(name, {}) | section
    return _file(document)


def carried_run_config(document: Mapping[str, Any] | None, args: Mapping[str, Any]) -> dict[str, bytes]:
    """The source's file, with the layout and storage of these arguments. Only it holds what a script set in code."""
    if not document or not isinstance(document.get("model"), dict):
        return {}
    copy = dict(document)
    copy["model"] = _carried_model(document["model"], args)
    copy["checkpoint"] = _changed(document.get("checkpoint"), {"ckpt_format": args["ckpt_format"]}) | _saved(args)
    if "tokenizer" in document:
        copy["tokenizer"] = _changed(document["tokenizer"], {"padded_vocab_size": args["padded_vocab_size"]})
    return _file(copy)


def _carried_model(section: dict[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    dtype = _dtype(args)
    changes = {RENAMED.get(name, name): args.get(name) for name in _CONVERTED.split()}
    changes |= {"params_dtype": dtype, "pipeline_dtype": dtype}
    if args["tensor_model_parallel_size"] == 1:
        changes["sequence_parallel"] = False
    model = _changed(section, changes)
    if "transformer" in model:
        model["transformer"] = _changed(model["transformer"], changes)
    if not model.get("should_pad_vocab"):
        model["vocab_size"] = args["padded_vocab_size"]
    return model


def _changed(section: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A section with new values for those keys that it has, and without those that Megatron derives from TP."""
    kept = {name: value for name, value in fields(section).items() if not str(name).endswith(_FOLLOW_TP)}
    return {name: changes.get(name, value) for name, value in kept.items()}


def _saved(args: Mapping[str, Any]) -> dict[str, bool]:
    """What the checkpoint holds beside its weights. Megatron-LM believes this over the args."""
    return {
        "save_optim": not args.get("no_save_optim", True),
        "save_rng": not args.get("no_save_rng", True),
        "fully_parallel_save": False,
    }


def _dtype(args: Mapping[str, Any]) -> dict[str, Any]:
    if args.get("bf16"):
        return _reference("torch.bfloat16")
    if args.get("fp16"):
        return _reference("torch.float16")
    return _reference("torch.float32")


def _reference(name: str) -> dict[str, Any]:
    """How the file names an object that is not to be called."""
    return {"_target_": name, "_call_": False}


def _file(document: Mapping[str, Any]) -> dict[str, bytes]:
    import yaml  # slow to import

    return {RUN_CONFIG: yaml.safe_dump(document).encode()}


def _provider(args: Mapping[str, Any]) -> dict[str, Any]:
    """The model's section: one of Bridge's stock classes, and its fields."""
    model: dict[str, Any] = {"_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider"}
    model |= {field: args[argument] for argument, field in RENAMED.items() if args.get(argument) is not None}
    if args.get("num_experts"):  # the default spec makes every layer alike
        block = "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec"
        model["transformer_layer_spec"] = {"_target_": block, "_partial_": True, "use_transformer_engine": True}
    gate = "torch.nn.functional.silu"
    if args.get("quick_geglu"):
        gate = "megatron.core.fusions.fused_bias_geglu.quick_gelu"
    model |= table.provider_fields(args)
    if args.get(mup.ON):
        model |= {name: args[name] for name in (mup.ON, *mup.SETTINGS) if args.get(name) is not None}
    if args.get(repeated_mtp.REPEATED):
        model[repeated_mtp.REPEATED] = True
    return model | {
        "activation_func": _reference(gate),
        "gated_linear_unit": True,
        "params_dtype": _dtype(args),
        "share_embeddings_and_output_weights": not args["untie_embeddings_and_output_weights"],
        "should_pad_vocab": True,
    }
