"""The settings that a Megatron checkpoint saved, under Megatron-LM's argument names.

They are read apart from the converter, so that one which it misreads reaches one side of the check and not both.
Throughout, `converters` are the converter's arguments for the same model, without those on how a job is run.
"""

import dataclasses
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from reshard.containers import dcp, torchzip
from reshard.containers.documents import read_yaml
from reshard.containers.megatron_state import read_common_state
from reshard.containers.unpickle import fields
from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.arguments import DEFAULTS, DROPS_STATES, UNTIED, Args, is_run_time
from reshard.forward.driver import accepted
from reshard.forward.driver.dialects import ALIASES, plain, translated
from reshard.forward.driver.printed import NO_FLAG, read_flags, value_of
from reshard.forward.request import Side, Sizes
from reshard.storage import FileInfo, Reader

RUN_CONFIG = "run_config.yaml"
_RANK_FILE = re.compile(r"mp_rank_[\d_]+/model_optim_rng\.pt")
# For these, None says nothing. For the rest it turns a feature off.
_NEVER_OFF = (*DEFAULTS, "num_layers", "kv_channels", "ffn_hidden_size", "max_position_embeddings")
_MUP = ("use_mup", "mup_embedding_mult", "mup_output_mult", "mup_attn_scale_power", "mup_base_head_dim")
_INTERLEAVING = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")
_OLD_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling")  # as reshard 0.2 saved them


def as_saved(side: Side) -> tuple[Side, list[str]]:
    """The side with the settings that it saved, and notes on what a pass says nothing about.

    The arguments that came with the side stay only for how it is run, and for what the checkpoint does not say.
    A target has only those settings that reach it through its flags.
    """
    if not side.is_megatron or configs.is_tower(side.config):
        return side, []
    converters = {name: value for name, value in side.megatron_args.items() if not is_run_time(name)}
    notes: list[str] = []
    documents = _read_documents(side.store, converters)
    saved = _merged(documents, converters, notes)
    if _is_whole(documents[0]):
        saved = _as_megatron_lm(saved, side)
    if unsaved := _unsaved(saved, converters):
        notes.append(f"the run's own {', '.join(unsaved)}: they were not saved, so reshard's reading of the config ran")

    args = {**side.megatron_args, **saved}
    if side.is_target and side.flags is not None:
        printed = _as_printed(args, converters, read_flags(side.flags), accepted.kept_args(side))
        if lost := _lost_for_want_of_a_flag(args, printed):
            notes.append(f"{', '.join(lost)}, which no flag of Megatron-LM's can set")
        args |= printed
    for name in _INTERLEAVING:
        if args.get(name) and not converters.get(name):
            args[name] = None
            notes.append(f"{name}: Megatron-LM interleaves the saved rows as it loads them, and they ran as saved")
    _complete(args, side)
    if side.unmapped:
        notes.append(f"the effect of the saved {', '.join(side.unmapped)} in training, or outside megatron-core")
    return dataclasses.replace(side, megatron_args=args, sizes=_sizes_as_saved(side.sizes, args)), notes


def _read_documents(store: Reader, converters: Args) -> list[Args]:
    """The saved args, and then the model of run_config.yaml if there is one."""
    files = store.files()
    args = fields(_common_state(store, files).get("args"))
    whole = _is_whole(args)
    if not whole:  # ms-swift 4 builds its model from the config, and saves only what may overrule that
        args = {name: args[name] for name in (*converters, "rope_scaling") if args.get(name) is not None}
    if RUN_CONFIG not in files:
        return [args]
    try:
        model = _run_config_model(store, files[RUN_CONFIG])
    except InputError:
        if whole:  # Megatron-LM loads without it
            return [args]
        raise
    if not whole:
        model = {"max_position_embeddings": model.get("seq_length"), **model}
    return [args, model]


def _common_state(store: Reader, files: Mapping[str, FileInfo]) -> Args:
    """What the checkpoint holds beside its tensors. Every rank file has a copy of that."""
    if dcp.INDEX in files:
        common = read_common_state(store, files, index=None)
        return common.fields if common else {}
    rank_files = [path for path in files if _RANK_FILE.fullmatch(path)]
    if not rank_files:
        return {}
    first = min(rank_files)
    return fields(torchzip.read_archive(store, first, files[first]).value)


def _run_config_model(store: Reader, info: FileInfo) -> Args:
    """The model's settings in run_config.yaml, with any that are nested under `transformer` lifted up."""
    document = fields(read_yaml(store, RUN_CONFIG, info))
    model = fields(document.get("model"))
    settings = {**model, **fields(model.get("transformer")), "_target_": model.get("_target_")}
    if fields(document.get("checkpoint")).get(DROPS_STATES):
        settings[DROPS_STATES] = True
    return settings


def _is_whole(args: Args) -> bool:
    """Whether saved args say all that the run had, as those of Megatron-LM and of reshard do."""
    return bool(args.get("num_layers") or args.get("encoder_num_layers"))


def _merged(documents: list[Args], converters: Args, notes: list[str]) -> Args:
    """The first value that the documents give for each argument. A later one that contradicts it gets a note."""
    saved: dict[str, Any] = {}
    for document in documents:
        for name, value in translated(document, converters, notes):
            if value is None and name in _NEVER_OFF:
                continue
            first = saved.setdefault(name, value)
            if name in converters and value is not None and value != first:
                notes.append(f"{name}={reprlib.repr(value)}, which is saved as well as the {first!r} that ran")
    return saved


def _as_megatron_lm(saved: Args, side: Side) -> Args:
    """Whole arguments, with defaults where the config must not fill them in: for muP, and for what has no flag."""
    if side.flags is not None:
        kept = accepted.kept_args(side)
        defaults = {name: DEFAULTS.get(name) for name in NO_FLAG if name not in kept}
        saved = {**defaults, **saved}
    if saved.get("use_mup"):
        return saved
    # Megatron reads none of these by their saved names. `reshard args` says them with muP's flags.
    has_old_multipliers = any(saved.get(name) for name in _OLD_MULTIPLIERS)
    if has_old_multipliers or (side.is_target and saved.get("softmax_scale")):
        said_by_flags = (*_MUP, "norm_epsilon", "softmax_scale")
        return {name: value for name, value in saved.items() if name not in said_by_flags}
    without_mup = {name: DEFAULTS.get(name) for name in _MUP}
    return {**without_mup, **saved}


def _unsaved(saved: Args, converters: Args) -> list[str]:
    """The arguments for which only the converter's word is had, and is not Megatron's default."""
    return [name for name, value in converters.items() if name not in saved and (value or 0) != DEFAULTS.get(name, 0)]


def _as_printed(args: Args, converters: Args, flags: Args, kept: list[str]) -> Args:
    """Each setting as the flags say it. A saved one that contradicts the converter stands, so that both are judged."""
    said = dict(flags)
    for alias, name in ALIASES.items():
        if alias in flags:
            said[name] = flags[alias]
    if not said.get("group_query_attention"):
        said["num_query_groups"] = said.get("num_attention_heads")

    agreed = [name for name, value in converters.items() if args[name] in (value, plain(value))]
    names = [*NO_FLAG, *agreed]
    if args.get("use_mup") and not converters.get("use_mup"):
        names.append("use_mup")
    printed = {}
    for name in names:
        if name in kept:
            printed[name] = args.get(name)
        else:
            printed[name] = said.get(name, DEFAULTS.get(name))
    return printed


def _lost_for_want_of_a_flag(args: Args, printed: Args) -> list[str]:
    names = [name for name in NO_FLAG if name != "softmax_scale"]  # muP's flags say that one
    return [name for name in names if args.get(name) not in (None, printed[name])]


def _complete(args: dict[str, Any], side: Side) -> None:
    """Do to the arguments, in place, what Megatron-LM does to them before it builds a model."""
    for name, value in args.items():
        if name.endswith("_freq") and isinstance(value, str):
            args[name] = value_of(value, args["num_layers"])  # text that is no pattern is refused later
    if window := args.get("window_size"):
        args["window_size"] = None if window[0] < 0 else (window[0], max(window[1], 0))  # -1 is no limit
    args["moe_router_load_balancing_type"] = _balancing_that_routes(args.get("moe_router_load_balancing_type"))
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


def _balancing_that_routes(balancing: Any) -> Any:
    """The saved kind of load balancing that changes a token's experts. Sinkhorn does, and a loss does not."""
    if not balancing:
        return "none"
    kinds = balancing if isinstance(balancing, list) else [balancing]
    return next((kind for kind in kinds if "aux_loss" not in str(kind)), "none")


def _sizes_as_saved(sizes: Sizes, args: Args) -> Sizes:
    """The sizes that decide how an adapter is cut follow the saved arguments too."""
    heads = args["num_attention_heads"]
    kv_heads = args["num_query_groups"] if args.get("group_query_attention") else heads
    return sizes._replace(heads=heads, kv_heads=kv_heads, tied=not args[UNTIED], experts=args.get("num_experts") or 0)
