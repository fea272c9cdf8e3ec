"""Megatron-LM's command line for a set of arguments."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from reshard.blocks.megatron import kinds
from reshard.formats.megatron.args import training

# Megatron-LM has no flag for these. muP's settings give the first, and the others are gaps where they matter.
_NO_FLAG = {"softmax_scale", *(name for kind in kinds() for name in kind.NO_FLAG)}
_WHEN_OFF = {
    "add_bias_linear": "--disable-bias-linear",
    "apply_rope_fusion": "--no-rope-fusion",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "bias_dropout_fusion": "--no-bias-dropout-fusion",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}
_WHEN_OFF |= {name: f"--no-{name.replace('_', '-')}" for kind in kinds() for name in kind.ON_BY_DEFAULT}
_RENAMED = {"virtual_pipeline_model_parallel_size": "num_virtual_stages_per_pipeline_rank"}
_SEVERAL_WORDS = ("spec", training.KIND, training.COEFFICIENT)
_WHOLE_NUMBERS = ("rotary_base", "rotary_seq_len_interpolation_factor")  # a fraction is a gap, which was accepted
# Every release has these defaults, and the older ones lack the flags.
_DEFAULTS = {
    "glu_linear_offset": 0.0,
    "softmax_type": "vanilla",
    "rotary_percent": 1.0,
    "moe_layer_freq": 1,
    "moe_router_score_function": "softmax",
    "original_max_position_embeddings": 4096,
}


def flags(args: Mapping[str, Any]) -> list[str]:
    """The words to give pretrain_gpt.py, unquoted. They need no --use-checkpoint-args."""
    skipped = set(_NO_FLAG)
    if args.get("pipeline_model_parallel_layout") or args.get("hybrid_layer_pattern"):
        skipped.add("virtual_pipeline_model_parallel_size")  # Megatron derives it, and refuses both together
    if not args.get("group_query_attention"):
        skipped.add("num_query_groups")
    if not args.get("num_experts"):
        skipped |= {"expert_model_parallel_size", "expert_tensor_parallel_size", "moe_grouped_gemm"}
    words: list[str] = []
    for name, value in args.items():
        if value is None or name in skipped or value == _DEFAULTS.get(name):
            continue
        flag = "--" + _RENAMED.get(name, name).replace("_", "-")
        if name in _WHEN_OFF:
            words += [] if value else [_WHEN_OFF[name]]
        elif isinstance(value, bool):
            words += [flag] if value else []
        elif name == "window_size":
            words += [flag, ",".join(map(str, value))]
        elif isinstance(value, str) and value.startswith("-"):  # a pattern that starts with an MLP
            words.append(f"{flag}={value}")
        elif name in _SEVERAL_WORDS and isinstance(value, list | tuple):
            words += [flag, *map(str, value)]
        elif name in _WHOLE_NUMBERS:
            words += [flag, str(max(round(value), 1))]
        else:
            words += [flag, _pattern(list(value)) if isinstance(value, list | tuple) else str(value)]
    # Newer releases group the experts by default. Older ones lack this flag, so it comes only where names depend on it.
    rank_files = args.get("ckpt_format") == "torch" and args.get("transformer_impl") != "local"
    if rank_files and args.get("num_experts") and not args.get("moe_grouped_gemm"):
        words.append("--no-moe-grouped-gemm")
    return words


def _pattern(marks: list[int]) -> str:
    """A list of ones and zeros in the short form that Megatron-LM evaluates."""
    if len(marks) > 2 and marks[0] != marks[1] and marks == marks[:2] * (len(marks) // 2):
        return f"[{marks[0]},{marks[1]}]*{len(marks) // 2}"
    return "+".join(f"[{mark}]*{len(list(run))}" for mark, run in groupby(marks))
