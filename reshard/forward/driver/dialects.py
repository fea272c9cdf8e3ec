"""Restate saved settings as Megatron-LM's arguments. Bridge, ms-swift and older releases say some in other words."""

import re
import reprlib
from typing import Any, NamedTuple

from reshard.containers.unpickle import fields
from reshard.errors import InputError
from reshard.forward.arguments import DEFAULTS, LLAMA3_CONSTANTS, PATTERN, UNTIED, Args, is_run_time

# What the config's fields and other releases call an argument.
ALIASES = {
    "encoder_num_layers": "num_layers",
    "num_moe_experts": "num_experts",
    "layernorm_epsilon": "norm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
}
_STOCK_MODEL = re.compile(r"megatron\.(core|training|bridge\.models\.(gpt|gpt_provider|mla_provider))\.")
_ROPE_ARGUMENT = re.compile("embedding_type|rope_|rotary_s|mscale|yarn_")


class _Activation(NamedTuple):
    gated: bool
    function: str  # its dotted name, which is never imported


_ACTIVATIONS = {  # by flag
    "swiglu": _Activation(True, "torch.nn.functional.silu"),
    "quick_geglu": _Activation(True, "megatron.core.fusions.fused_bias_geglu.quick_gelu"),
    "squared_relu": _Activation(False, "megatron.core.activations.squared_relu"),
}


def translated(document: Args, converters: Args, notes: list[str]) -> list[tuple[str, Any]]:
    """One saved document's settings, as pairs of an argument's name and its value.

    `converters` are the arguments as the converter reads them. What cannot run as it was saved is added to `notes`.
    """
    args = {str(name): plain(value) for name, value in document.items() if not is_run_time(str(name))}
    latent = bool({**converters, **args}.get("multi_latent_attention"))
    provider = args.get("_target_")
    if provider and not _STOCK_MODEL.match(str(provider)):
        notes.append(f"the code of {provider!s:.100}, in place of which the stock model ran")
    if str(provider).endswith("GLM5ModelConfig"):
        args |= _indexer_period(args)
    if pattern := args.get(PATTERN) or plain(document.get("hybrid_override_pattern")):
        args[PATTERN] = pattern
    if "share_embeddings_and_output_weights" in args:
        args[UNTIED] = not args["share_embeddings_and_output_weights"]
    if args.pop("activation_func", None):
        args |= _activation_flags(document["activation_func"], bool(args.get("gated_linear_unit")))
    if args.get("use_rotary_position_embeddings"):
        args["position_embedding_type"] = "rope"
    if devices := args.pop("moe_router_topk_limited_devices", None):  # a group is an EP rank of the run
        args["moe_router_num_groups"] = plain(document.get("expert_model_parallel_size", 1))
        args["moe_router_group_topk"] = devices
    args |= _query_groups(args, latent)
    if not latent:
        args |= _yarn_scales(args)
    args |= _rope_scaling(_saved_scaling(document, args), latent, converters, notes)

    # An argument's own name comes first, since the first value that is met counts.
    pairs = [(name, value) for name, value in args.items() if name not in ALIASES]
    pairs += [(name, args[alias]) for alias, name in ALIASES.items() if alias in args]
    return pairs


def plain(value: Any) -> Any:
    """What may go to a rank: numbers, text and flat lists. Any other becomes a description, which no field takes."""
    if type(value) in (list, tuple):
        return [_plain_item(item) for item in value]
    return _plain_item(value)


def _plain_item(value: Any) -> Any:
    if type(value) in (bool, int, float, str):
        return value
    return f"<{type(value).__name__}>" if value else None


def _indexer_period(args: Args) -> Args:
    """Which layers have an indexer, counted in Megatron's layers. Bridge's GLM-5 leaves the MLP layers uncounted."""
    period = args.get("dsa_indexer_topk_freq") or 1
    if period <= 1:
        return {}
    offset = max(args.get("dsa_indexer_skip_topk_offset") or 0, 1)
    return {"dsa_indexer_topk_freq": 2 * period, "dsa_indexer_skip_topk_offset": 2 * offset - 1}


def _activation_flags(function: Any, gated: bool) -> Args:
    """Megatron-LM's flags for a saved activation function. With none of them set, it computes a plain GELU."""
    function = fields(function).get("_target_", function)
    flags = {}
    for flag, activation in _ACTIVATIONS.items():
        names = (activation.function, activation.function.rpartition(".")[2])
        flags[flag] = gated == activation.gated and function in names
    is_plain_gelu = not gated and str(function).rpartition(".")[2] == "gelu"
    if not any(flags.values()) and not is_plain_gelu:
        raise InputError(
            f"The checkpoint's saved activation_func is {reprlib.repr(function)}, and the forward check runs only a "
            "gated silu or quick_gelu, or a plain gelu or squared_relu. Check the bytes alone."
        )
    return flags


def _query_groups(args: Args, latent: bool) -> Args:
    """The groups that took effect: a saved count is ignored if grouping is off, and by latent attention."""
    heads = args.get("num_attention_heads")
    if not heads or args.keys().isdisjoint({"num_query_groups", "group_query_attention"}):
        return {}
    groups = heads
    if not latent and args.get("group_query_attention", True):
        groups = args.get("num_query_groups") or heads
    return {"num_query_groups": groups, "group_query_attention": groups != heads}


def _yarn_scales(args: Args) -> Args:
    """YaRN's scales under the flags' names, where they were saved under those that GPTModel reads."""
    if args.get("position_embedding_type") != "yarn" or "yarn_rotary_scaling_factor" not in args:
        return {}
    scales = {"mscale": args.get("yarn_mscale"), "mscale_all_dim": args.get("yarn_mscale_all_dim")}
    if None in scales.values():  # Megatron ignores one without the other
        scales = {name: DEFAULTS[name] for name in scales}
    return {**scales, "rotary_scaling_factor": args["yarn_rotary_scaling_factor"]}


def _saved_scaling(document: Args, args: Args) -> Any:
    """The saved rope_scaling: a switch, or transformers' settings. Early Bridge has Llama 3's as separate fields."""
    if "old_context_len" not in args:
        return document.get("rope_scaling")
    scaling = {name: args.get(name) for name in LLAMA3_CONSTANTS}
    scaling["factor"] = args.get("scale_factor")
    scaling["type"] = "llama3"
    scaling["original_max_position_embeddings"] = args["old_context_len"]
    return scaling


def _rope_scaling(scaling: Any, latent: bool, converters: Args, notes: list[str]) -> Args:
    """The arguments for a saved rope_scaling. ms-swift saves transformers' own, and has transformers compute it."""
    if isinstance(scaling, bool):
        return {"use_rope_scaling": scaling}
    if not scaling:
        return {}
    settings = {name: plain(value) for name, value in fields(scaling).items() if value is not None}
    equivalent = _equivalent_args(settings, latent)
    if equivalent is not None:
        return equivalent
    notes.append(f"the saved rope_scaling, {reprlib.repr(scaling)}: the nearest that Megatron has ran instead")
    return {name: value for name, value in converters.items() if _ROPE_ARGUMENT.search(name)}


def _equivalent_args(scaling: Args, latent: bool) -> Args | None:
    """The arguments under which Megatron computes transformers' scaling, or None if there are none."""
    kind = scaling.get("rope_type", scaling.get("type"))
    factor = scaling.get("factor")
    if kind in ("default", "mrope"):
        return {}
    if not factor:
        return None
    if kind == "yarn":
        return _yarn_args(scaling, latent)
    if latent:
        return None
    if kind == "linear":
        return {"rotary_seq_len_interpolation_factor": factor}
    if kind == "llama3" and all(scaling.get(name) == fixed for name, fixed in LLAMA3_CONSTANTS.items()):
        return {"use_rope_scaling": True, "rope_scaling_factor": factor}
    return None


def _yarn_args(scaling: Args, latent: bool) -> Args | None:
    mscale = scaling.get("mscale")
    mscale_all_dim = scaling.get("mscale_all_dim")
    if "attention_factor" in scaling or not scaling.get("truncate", True):
        return None
    if bool(mscale) != bool(mscale_all_dim) or "original_max_position_embeddings" not in scaling:
        return None
    switch = "rope_type" if latent else "position_embedding_type"
    prefix = "" if latent else "yarn_"
    args = {
        switch: "yarn",
        "rotary_scaling_factor": scaling["factor"],
        "mscale": mscale or DEFAULTS["mscale"],
        "mscale_all_dim": mscale_all_dim or DEFAULTS["mscale_all_dim"],
    }
    for name in ("original_max_position_embeddings", "beta_fast", "beta_slow"):
        args[prefix + name] = scaling.get(name) or DEFAULTS[name]
    return args
