"""A Megatron model that no family has. Its blocks give only its shapes, and its arguments are carried as they are."""

import reprlib
from collections.abc import Mapping
from typing import Any

from reshard.blocks.saved_args import SavedArgs
from reshard.checkpoint.checkpoint import Description, Limit, Origin
from reshard.checkpoint.saved_run import SavedRun
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tokenizer import Tokenizer
from reshard.containers.unpickle import fields
from reshard.errors import InputError
from reshard.families.family import NO_FAMILY
from reshard.families.registry import nearest_family
from reshard.formats.megatron.args import mup, read
from reshard.formats.megatron.args.refused import REFUSED, unsupported
from reshard.formats.megatron.args.run_config import class_name
from reshard.formats.megatron.args.table import saved_name
from reshard.formats.megatron.args.unmapped import unmapped
from reshard.formats.megatron.args.write import megatron_args
from reshard.formats.megatron.evidence import Evidence
from reshard.formats.megatron.keys import fields_in_keys
from reshard.model import Arch

FORMATS = ("megatron", "megatron-legacy")
TOKENS = "reshard_tokens"  # in the args that we save: the embedding's rows that are not our padding
# Blocks refuse some values of these, and no shape depends on them.
_SHAPELESS = {"window_size": None, "use_rope_scaling": False, "mscale_all_dim": None}
# Besides those that the blocks write, these have a flag and decide the mathematics, each if its switch is on.
_FLAGGED = {
    **{name: name for name in (*REFUSED, "swiglu", "quick_geglu", "rotary_seq_len_interpolation_factor")},
    **{name: name for name in ("use_mup", "use_grouped_gemm_for_shared_expert")},
    **dict.fromkeys(("moe_expert_capacity_factor", "moe_token_drop_policy"), "moe_expert_capacity_factor"),
    **dict.fromkeys(("mup_base_hidden_size", "mup_base_head_dim", "mup_embedding_mult"), "use_mup"),
    **dict.fromkeys(("mup_output_mult", "mup_attn_scale_power"), "use_mup"),
    "rope_scaling_factor": "use_rope_scaling",
}
_FUSIONS = ("apply_rope_fusion", "bias_gelu_fusion", "bias_dropout_fusion")  # some models need them off
_FUNCTIONS = {"swiglu": "silu", "quick_geglu": "quick_gelu", "squared_relu": "squared_relu"}


def describe(args: Mapping[str, Any], evidence: Evidence, side_files: SideFiles, where: str) -> Description | None:
    """The model that the arguments saved in the folder `where` give, or None if they hold no architecture."""
    saved = SavedArgs(args)
    gated = any(map(saved.flag, ("swiglu", "quick_geglu", "gated_linear_unit")))
    same_shapes = {"swiglu": gated, "squared_relu": not gated, "quick_geglu": False}
    tokens = Tokenizer(side_files).count
    arch = read.read_arch({**args, **_SHAPELESS, **same_shapes}, tokens)
    if arch is None:
        return None
    foreign = _foreign_settings(args)
    shapeless = {name: args[name] for name in _SHAPELESS if args.get(name)}
    vocab = saved.count(TOKENS) or max(arch.vocab, min(tokens, evidence.vocab_rows))
    known = {"vocab": vocab, "mtp_layers": evidence.mtp_layers, "unmapped": foreign | shapeless}
    arch = arch.replace(fields_in_keys(evidence.keys) | known)
    try:
        _ = arch.stack
    except (ValueError, ArithmeticError) as error:
        raise InputError(f"The arguments saved in {where} describe no model: {error}. Correct them.") from error
    return Description(NO_FAMILY, arch, {}, side_files, formats=Limit(FORMATS, _no_family(arch, foreign, where)))


def _foreign_settings(args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments whose values no block takes."""
    saved = SavedArgs(args)
    foreign = {name: saved.raw(name) for name, _ in unsupported(saved)}
    for name in _SHAPELESS:
        try:
            read.saved_fields(SavedArgs({**args, **_SHAPELESS, name: args.get(name)}))
        except InputError:
            foreign[name] = args[name]
    return foreign


def _no_family(arch: Arch, foreign: Mapping[str, Any], where: str) -> str:
    """The refusal of a target that needs a family."""
    usual = arch.replace({"activation": "silu", "norm.bias": False, "positions.rows": 0, "norm.zero_centered": False})
    near, lacking = nearest_family(usual)
    settings = [f"{name}={reprlib.repr(value)}" for name, value in foreign.items()]
    settings += [name for name in dict.fromkeys(map(saved_name, lacking)) if name not in foreign]
    return (
        f"No family that reshard knows has the architecture saved in {where}: the nearest, {near.model_type}, differs "
        f"in {', '.join(settings) or 'its settings'}. It converts to Megatron's formats. If it has a "
        "Hugging Face model, give that with --like, and see docs/adding-a-family.md."
    )


def origin(run: SavedRun) -> Origin:
    """The run's settings that may change its model, and that none of the printed flags says."""
    names = [name for name in (*unmapped(run.args), *unmapped(run.run_config_args)) if name not in _FLAGGED]
    function = run.run_config_args.get("activation_func") or run.args.get("activation_func")
    by_flags = next((name for flag, name in _FUNCTIONS.items() if run.args.get(flag)), "gelu")
    if function and class_name(function) != by_flags:
        names.append("activation_func")
    if fields(run.args.get("rope_scaling")):  # ms-swift 3's, which it has transformers compute
        names.append("rope_scaling")
    return Origin(tuple(dict.fromkeys(names)), from_a_run=True)


def saved_args(arch: Arch) -> dict[str, Any]:
    """All that a conversion changes in the arguments, but for the layout and the storage."""
    return {TOKENS: arch.vocab, "mtp_num_layers": arch.mtp_layers or None}


def loading_args(arch: Arch, args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that build the model. The blocks say which count, and the checkpoint their values."""
    loading = megatron_args(arch) | {"swiglu": False, "squared_relu": False}
    names = [*loading, *_FUSIONS, *(name for name, switch in _FLAGGED.items() if args.get(switch))]
    loading |= {name: args[name] for name in names if args.get(name) is not None}
    if args.get("moe_router_load_balancing_type") in ("sinkhorn", ["sinkhorn"]):
        loading["moe_router_load_balancing_type"] = "sinkhorn"
    loading |= mup.args(arch, mup.beyond_config(arch, args), loading, args)  # which can also give a scale set in code
    return loading | {"vocab_size": arch.vocab, "mtp_num_layers": arch.mtp_layers or None}


def differing_args(arch: Arch, one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """The arguments in which two runs of this shape compute different models."""
    first = loading_args(arch, one)
    second = loading_args(arch, other)
    without_effect = (*_FUSIONS, "hidden_dropout", "attention_dropout")
    return [name for name in first | second if name not in without_effect and first.get(name) != second.get(name)]


def lists_layers(args: Mapping[str, Any]) -> bool:
    """Whether a job with these arguments asks for keys by layer, even if its layers are alike."""
    return any(args.get(name) not in (None, 1) for name in ("moe_layer_freq", "linear_attention_freq"))
