"""Megatron-LM's command line for a set of arguments."""

from collections.abc import Mapping
from typing import Any

from reshard.formats.megatron.args.table import flag_words


def flags(args: Mapping[str, Any]) -> list[str]:
    """The words to give pretrain_gpt.py, unquoted. They need no --use-checkpoint-args."""
    skipped = _without_effect(args)
    words: list[str] = []
    for name, value in args.items():
        if name not in skipped:
            words += flag_words(name, value)
    # Newer releases group the experts by default. Older ones lack this flag, so it comes only where names depend on it.
    names_show_grouping = args.get("ckpt_format") == "torch" and args.get("transformer_impl") != "local"
    if names_show_grouping and args.get("num_experts") and not args.get("moe_grouped_gemm"):
        words.append("--no-moe-grouped-gemm")
    return words


def _without_effect(args: Mapping[str, Any]) -> set[str]:
    """The arguments that the others make needless."""
    names = set()
    if args.get("pipeline_model_parallel_layout") or args.get("hybrid_layer_pattern"):
        names.add("virtual_pipeline_model_parallel_size")  # Megatron derives it, and refuses both together
    if not args.get("group_query_attention"):
        names.add("num_query_groups")
    if not args.get("num_experts"):
        names |= {"expert_model_parallel_size", "expert_tensor_parallel_size", "moe_grouped_gemm"}
    return names
