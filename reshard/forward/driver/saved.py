"""The settings that a Megatron checkpoint saved, under Megatron-LM's argument names. Needs no torch.

They are read apart from the converter, so that one which it misreads reaches one side of the check and not both.
"""

import contextlib
import dataclasses
import fnmatch
import re
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from reshard.containers import dcp, torchzip
from reshard.containers.documents import yaml_document
from reshard.containers.unpickle import fields
from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.driver import accepted
from reshard.forward.driver.printed import NO_FLAG, read_flags, value_of
from reshard.forward.modules import PATTERN
from reshard.forward.request import MEGATRON, Side
from reshard.storage import FileInfo, Reader

Args = dict[str, Any]
RUN_CONFIG = "run_config.yaml"
# How a job ran and trained, which the check decides for itself. Any other field of TransformerConfig runs as saved.
_RUN_TIME = """
    *_parallel_size *pipeline* *_cp_* cp_comm_type gtp_* *nccl* *_overlap *_comm_stream symmetric_ar_type ckpt_format
    vocab_size padded_vocab_size *_divisible_by *_impl *_backend* *_fusion* *fused* *_fuser *grouped_gemm* moe_*grouped*
    *cuda_graph* *recompute* *offload* persist_layer_norm memory_efficient_* *_invariant_* mlp_chunks_* use_te_* flash_*
    *inference* cache_mla_latents distribute_saved_* *_dispatcher_* *deepep* *hybridep* moe_paged_* moe_*pad* test_mode
    *_mem_eff_path *_dtype *bf16* fp16 *fp8* *fp4* *kitchen* fp32_residual_connection *_quantization quant_recipe
    apply_query_key_layer_scaling *_dropout *init_method* *_loss* qk_clip* *_capacity_factor moe_token_drop* *_replay
    *_jitter_eps moe_router_force_* *_load_balance *_logg* *hybrid_override_pattern is_hybrid_model spec
    sequence_parallel
"""
is_run_time = re.compile("|".join(map(fnmatch.translate, _RUN_TIME.split()))).match
# Megatron's defaults, where they are not off.
DEFAULTS: Args = {
    **dict.fromkeys(("rotary_percent", "rotary_scaling_factor", "mscale", "beta_slow", "yarn_beta_slow"), 1.0),
    **dict.fromkeys(("original_max_position_embeddings", "yarn_original_max_position_embeddings"), 4096),
    **dict.fromkeys(("mup_embedding_mult", "mup_output_mult", "mup_attn_scale_power"), 1.0),
    "moe_layer_freq": 1,
    "beta_fast": 32,
    "yarn_beta_fast": 32,
    "yarn_correction_range_round_to_int": True,
    "mscale_all_dim": 0.0,
    "norm_epsilon": 1e-5,
    "rotary_base": 10000,
    "rope_scaling_factor": 8.0,
    "add_bias_linear": True,
    "softmax_type": "vanilla",
    "moe_router_score_function": "softmax",
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
}
# For these, None says nothing. For the rest it turns a feature off.
_NEVER_OFF = (*DEFAULTS, "num_layers", "kv_channels", "ffn_hidden_size", "max_position_embeddings")
# What the config's fields and other releases call an argument.
_ALIASES = {
    "encoder_num_layers": "num_layers",
    "num_moe_experts": "num_experts",
    "layernorm_epsilon": "norm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}
# Each activation's flag, whether it is gated, and its function, which is never imported.
_ACTIVATIONS = {
    "swiglu": (True, "torch.nn.functional.silu"),
    "quick_geglu": (True, "megatron.core.fusions.fused_bias_geglu.quick_gelu"),
    "squared_relu": (False, "megatron.core.activations.squared_relu"),
}
_LLAMA3 = configs.LLAMA3_IN_MEGATRON
_MUP = ("use_mup", "mup_embedding_mult", "mup_output_mult", "mup_attn_scale_power", "mup_base_head_dim")
_OLD_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling")  # as reshard 0.2 saved them
_STOCK_MODEL = re.compile(r"megatron\.(core|training|bridge\.models\.(gpt|gpt_provider|mla_provider))\.")


def as_saved(side: Side) -> tuple[Side, list[str]]:
    """The side with the settings that it saved, and what a pass says nothing about.

    The arguments that came with the side stay only for how it is run, and for what the checkpoint does not say.
    A target has only those settings that reach it through its flags.
    """
    if side.format not in MEGATRON or configs.is_tower(side.config):
        return side, []
    given = {name: value for name, value in side.megatron_args.items() if not is_run_time(name)}
    saved: Args = {}
    notes: list[str] = []
    documents = list(_documents(side.store, given))
    for document in documents:
        for name, value in _translated(document, given, notes):
            if name in given and value is not None and (first := saved.get(name, value)) != value:
                notes.append(f"{name}={reprlib.repr(value)}, which is saved as well as the {first!r} that ran")
            if value is not None or name not in _NEVER_OFF:
                saved.setdefault(name, value)
    kept = accepted.kept_args(side.accepted)
    if _is_whole(documents[0]):
        saved = _as_megatron_lm(saved, side, kept)
    args = {**side.megatron_args, **saved}
    if names := [n for n, value in given.items() if n not in saved and (value or 0) != DEFAULTS.get(n, 0)]:
        notes.append(f"the run's own {', '.join(names)}: they were not saved, so reshard's reading of the config ran")
    if side.is_target and side.flags is not None:
        printed = _as_printed(args, given, read_flags(side.flags), kept)
        dropped = [name for name in NO_FLAG if args.get(name) not in (None, printed[name])]
        if names := [name for name in dropped if name != "softmax_scale"]:  # muP's flags say that one
            notes.append(f"{', '.join(names)}, which no flag of Megatron-LM's can set")
        args |= printed
    args = _completed(args, side)
    if side.unmapped:
        notes.append(f"the effect of the saved {', '.join(side.unmapped)} in training, or outside megatron-core")
    return dataclasses.replace(side, megatron_args=args), notes


def _as_megatron_lm(saved: Args, side: Side, kept: list[str]) -> Args:
    """Whole arguments say all that a run had, so the config gives it neither muP nor what has no flag."""
    unsaved = {name: DEFAULTS.get(name) for name in NO_FLAG if name not in kept and side.flags is not None}
    saved = unsaved | saved
    if saved.get("use_mup"):
        return saved
    # Megatron reads none of these by their saved names. `reshard args` says them with muP's flags.
    if any(saved.get(name) for name in _OLD_MULTIPLIERS) or (side.is_target and saved.get("softmax_scale")):
        return {name: value for name, value in saved.items() if name not in (*_MUP, "norm_epsilon", "softmax_scale")}
    return {name: DEFAULTS.get(name) for name in _MUP} | saved


def _as_printed(args: Args, given: Args, printed: Args, kept: list[str]) -> Args:
    """Each setting as the flags say it. A saved one that contradicts the converter stands, so that both are judged."""
    printed = printed | {name: printed[alias] for alias, name in _ALIASES.items() if alias in printed}
    if not printed.get("group_query_attention"):
        printed["num_query_groups"] = printed.get("num_attention_heads")
    names = [*NO_FLAG, *(name for name, value in given.items() if args[name] in (value, _plain(value)))]
    if args.get("use_mup") and not given.get("use_mup"):
        names.append("use_mup")
    return {name: args.get(name) if name in kept else printed.get(name, DEFAULTS.get(name)) for name in names}


def _is_whole(args: Args) -> bool:
    """Whether Megatron-LM saved them, or reshard."""
    return bool(args.get("num_layers") or args.get("encoder_num_layers"))


def _documents(store: Reader, given: Args) -> Iterator[Args]:
    """The args, and then the model of run_config.yaml."""
    files = store.files()
    args = fields(_common_state(store, files).get("args"))
    whole = _is_whole(args)
    # ms-swift 4 builds its model from the config, and saves only what may overrule that.
    yield args if whole else {name: args[name] for name in (*given, "rope_scaling") if args.get(name) is not None}
    if RUN_CONFIG in files:
        with contextlib.suppress(*[InputError] * whole):  # Megatron-LM loads without it
            text = store.read(RUN_CONFIG, 0, *files[RUN_CONFIG])
            model = fields(fields(yaml_document(text, store.name(RUN_CONFIG))).get("model"))
            flat = model | fields(model.get("transformer")) | {"_target_": model.get("_target_")}
            yield flat if whole else {"max_position_embeddings": flat.get("seq_length")} | flat


def _common_state(store: Reader, files: Mapping[str, FileInfo]) -> Args:
    rank_files = sorted(path for path in files if re.fullmatch(r"mp_rank_[\d_]+/model_optim_rng\.pt", path))
    for path in ["common.pt"] if dcp.INDEX in files else rank_files:
        if path in files:
            return fields(torchzip.read_archive(store, path, files[path]).value)
    if dcp.INDEX in files and (item := dcp.read_index(store, files).objects.get("common_state/shard_0_1")):
        value = dcp.read_object(store, item).value
        return fields(value[0] if isinstance(value, list) and value else value)
    return {}


def _translated(raw: Args, given: Args, notes: list[str]) -> Iterator[tuple[str, Any]]:
    """One document's settings, with those that Bridge, ms-swift or an older release says in other words."""
    args = {str(name): _plain(value) for name, value in raw.items() if not is_run_time(str(name))}
    latent = (given | args).get("multi_latent_attention")
    if (target := args.get("_target_")) and not _STOCK_MODEL.match(str(target)):
        notes.append(f"the code of {target!s:.100}, in place of which the stock model ran")
    if str(target).endswith("GLM5ModelConfig") and (period := args.get("dsa_indexer_topk_freq") or 1) > 1:
        offset = max(args.get("dsa_indexer_skip_topk_offset") or 0, 1)  # it leaves the MLP layers uncounted
        args |= {"dsa_indexer_topk_freq": 2 * period, "dsa_indexer_skip_topk_offset": 2 * offset - 1}
    if pattern := args.get(PATTERN) or _plain(raw.get("hybrid_override_pattern")):
        args[PATTERN] = pattern
    if "share_embeddings_and_output_weights" in args:
        args["untie_embeddings_and_output_weights"] = not args["share_embeddings_and_output_weights"]
    if args.pop("activation_func", None):
        args |= _activation(raw["activation_func"], bool(args.get("gated_linear_unit")))
    if args.get("use_rotary_position_embeddings"):
        args["position_embedding_type"] = "rope"
    if devices := args.pop("moe_router_topk_limited_devices", None):  # a group is an EP rank of the run
        args |= {"moe_router_num_groups": _plain(raw.get("expert_model_parallel_size", 1))}
        args |= {"moe_router_group_topk": devices}
    if (heads := args.get("num_attention_heads")) and ("num_query_groups" in args or "group_query_attention" in args):
        groups = (not latent and args.get("group_query_attention", True) and args.get("num_query_groups")) or heads
        args |= {"num_query_groups": groups, "group_query_attention": groups != heads}
    if args.get("position_embedding_type") == "yarn" and "yarn_rotary_scaling_factor" in args and not latent:
        scales = args.get("yarn_mscale"), args.get("yarn_mscale_all_dim")  # Megatron ignores one without the other
        args["mscale"], args["mscale_all_dim"] = (1.0, 0.0) if None in scales else scales
        args["rotary_scaling_factor"] = args["yarn_rotary_scaling_factor"]
    scaling = raw.get("rope_scaling")
    if "old_context_len" in args:  # early Bridge
        scaling = {name: args.get(name) for name in _LLAMA3} | {"factor": args.get("scale_factor"), "type": "llama3"}
        scaling["original_max_position_embeddings"] = args["old_context_len"]
    if isinstance(scaling, bool):
        args["use_rope_scaling"] = scaling
    elif scaling and (said := _rope_args(fields(scaling), bool(latent))) is not None:
        args |= said
    elif scaling:
        args |= {name: given[name] for name in given if re.search("embedding_type|rope_|rotary_s|mscale|yarn_", name)}
        notes.append(f"the saved rope_scaling, {reprlib.repr(scaling)}: the nearest that Megatron has ran instead")
    yield from ((name, value) for name, value in args.items() if name not in _ALIASES)
    yield from ((name, args[alias]) for alias, name in _ALIASES.items() if alias in args)


def _activation(function: Any, gated: bool) -> Args:
    function = fields(function).get("_target_", function)
    flags = {
        flag: gated == gate and function in (path, path.rpartition(".")[2])
        for flag, (gate, path) in _ACTIVATIONS.items()
    }
    if not any(flags.values()) and (gated or str(function).rpartition(".")[2] != "gelu"):
        raise InputError(
            f"The checkpoint's saved activation_func is {reprlib.repr(function)}, and the forward check runs only a "
            "gated silu or quick_gelu, or a plain gelu or squared_relu. Check the bytes alone."
        )
    return flags


def _rope_args(scaling: Args, latent: bool) -> Args | None:
    """ms-swift saves transformers' rope_scaling, and has transformers compute it. None if no argument says the same."""
    said = {name: _plain(value) for name, value in scaling.items() if value is not None}
    kind = said.get("rope_type", said.get("type"))
    factor = said.get("factor")
    if kind in ("default", "mrope"):
        return {}
    if kind == "linear" and factor and not latent:
        return {"rotary_seq_len_interpolation_factor": factor}
    if kind == "llama3" and factor and not latent and all(said.get(name) == fixed for name, fixed in _LLAMA3.items()):
        return {"use_rope_scaling": True, "rope_scaling_factor": factor}
    scales = said.get("mscale"), said.get("mscale_all_dim")
    usual = "attention_factor" not in said and said.get("truncate", True) and all(scales) == any(scales)
    if kind != "yarn" or not (factor and usual and "original_max_position_embeddings" in said):
        return None
    names = ("original_max_position_embeddings", "beta_fast", "beta_slow")
    return {
        "rope_type" if latent else "position_embedding_type": "yarn",
        "rotary_scaling_factor": factor,
        "mscale": scales[0] or 1.0,
        "mscale_all_dim": scales[1] or 0.0,
        **{("" if latent else "yarn_") + name: said.get(name) or DEFAULTS[name] for name in names},
    }


def _plain(value: Any, nested: bool = False) -> Any:
    """What may go to a rank: numbers, text and flat lists. Any other becomes a description, which no field takes."""
    if type(value) in (list, tuple) and not nested:
        return [_plain(item, True) for item in value]
    if type(value) in (bool, int, float, str):
        return value
    return f"<{type(value).__name__}>" if value else None


def _completed(args: Args, side: Side) -> Args:
    """What Megatron-LM does to its arguments before it builds a model."""
    for name in [name for name, value in args.items() if name.endswith("_freq") and isinstance(value, str)]:
        args[name] = value_of(args[name], args["num_layers"])  # text that is no pattern is refused later
    if window := args.get("window_size"):
        args["window_size"] = None if window[0] < 0 else (window[0], max(window[1], 0))  # -1 is no limit
    balancing = args.get("moe_router_load_balancing_type") or "none"  # a loss changes no choice, but Sinkhorn does
    kinds = balancing if isinstance(balancing, list) else [balancing]
    args["moe_router_load_balancing_type"] = next((kind for kind in kinds if "aux_loss" not in str(kind)), "none")
    if args.get("experimental_attention_variant") == "gdn":
        args["experimental_attention_variant"] = "gated_delta_net"  # which every release knows
    for name in ("mtp_num_layers", "mtp_use_repeated_layer"):  # those stored, and not dropped
        args[name] = side.megatron_args.get(name) or None
    if args.get("moe_num_hash_layers") and not args.get("hash_moe_vocab_size"):
        args["hash_moe_vocab_size"] = args["vocab_size"]
    if not args.get("kv_channels"):
        args["kv_channels"] = args["hidden_size"] // args["num_attention_heads"]
    if args.get("multi_latent_attention"):
        args["kv_channels"] = args["v_head_dim"]  # Megatron ignores it there, but for its local attention
    if args["position_embedding_type"] == "mrope" and configs.language_prefix(side.config):
        args["position_embedding_type"] = "rope"  # the same for text, and the check chooses an image's angles itself
    if args.get("num_experts") and not args.get("moe_ffn_hidden_size"):
        args["moe_ffn_hidden_size"] = args["ffn_hidden_size"]
    return args
