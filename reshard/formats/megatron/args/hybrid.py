"""A HybridModel's arguments count attention and the MLP as a layer each. All other code sees a GPTModel's."""

import re
from collections.abc import Mapping
from typing import Any

from reshard.blocks.megatron import kinds
from reshard.blocks.saved_args import LETTERS, MAX_LAYERS, SavedArgs
from reshard.formats.megatron.params import Params
from reshard.layout import Stage, layout_string

PATTERN = "hybrid_layer_pattern"
SPEC = ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"]
_OLD_PATTERN = "hybrid_override_pattern"
_MLP_LETTERS = "E-"
_OF_THE_CLASS = (PATTERN, _OLD_PATTERN, "mtp_hybrid_override_pattern", "is_hybrid_model")
_OF_MIXERS = ("linear_attention_freq", "window_attn_skip_freq", "no_rope_freq")  # a mark for each layer
_PLACEMENT = re.compile(r"decoder_(first|last)_pipeline|account_for_.*_split|pipeline_model_parallel_layout")


def as_gpt(args: dict[str, Any]) -> dict[str, Any]:
    """Saved arguments, counting layers as Hugging Face does. A GPTModel's do so already."""
    saved = SavedArgs(args)
    pattern_name = PATTERN if saved.text(PATTERN) else _OLD_PATTERN
    pattern = saved.text(pattern_name)
    if not pattern:
        return args
    decoder, *mtp_layers = pattern.split("/")
    chunks = decoder.split("|")
    letters = "".join(chunks)
    known = "".join(kind.HYBRID.letters for kind in kinds())
    if not 0 < len(letters) <= MAX_LAYERS or set(letters) - set(known):
        raise saved.unsupported(pattern_name, "a kind of layer that reshard lacks")
    paired = _is_paired(letters)
    layers = re.findall("..", letters) if paired else list(letters)

    gpt = {name: value for name, value in args.items() if name not in _OF_THE_CLASS}
    gpt["num_layers"] = len(layers)
    gpt[LETTERS] = " ".join(layers)
    if set(letters) & set(_MLP_LETTERS):
        gpt["moe_layer_freq"] = [int("E" in layer) for layer in layers]
    for name in _OF_MIXERS:
        marks = saved.pattern(name, len(letters))
        if marks and paired:
            gpt[name] = _marks_of_pairs(name, marks, len(letters))
    if len(chunks) > 1:
        gpt["pipeline_model_parallel_layout"] = layout_string([len(chunk) for chunk in chunks], len(mtp_layers))
    if _is_stock_spec(args.get("spec")):
        gpt["spec"] = None
    return gpt


def as_built(args: Mapping[str, Any], params: Params, stages: list[Stage]) -> dict[str, Any]:
    """A GPTModel's arguments, as the model class of this build takes them."""
    built = {name: value for name, value in args.items() if name != LETTERS}
    if not params.build.hybrid:
        return built
    sites = params.decoder
    built = {name: value for name, value in built.items() if not _PLACEMENT.match(name)}  # the pattern says it
    for name in _OF_MIXERS:
        marks = built.get(name)
        if isinstance(marks, list):
            built[name] = [0 if site.module.letter in _MLP_LETTERS else int(marks[site.layer]) for site in sites]
    for block in params.blocks:
        built |= block.hybrid_args()
    if built.get("num_experts"):
        built["moe_layer_freq"] = [1 if site.module.expert else 0 for site in sites]
    built["num_layers"] = len(sites)
    built[PATTERN] = _pattern(params, stages)
    built["spec"] = args.get("spec") or SPEC
    return built


def _is_paired(letters: str) -> bool:
    """Whether each mixer and the MLP after it are one of Hugging Face's layers."""
    for kind in kinds():
        if kind.HYBRID.unpaired and set(kind.HYBRID.letters) & set(letters):
            return False
    return re.fullmatch(r"([^E-][E-])+", letters) is not None


def _marks_of_pairs(name: str, marks: int | list[int], letters: int) -> list[int]:
    """The marks of the mixers alone, from a period or from a mark for each letter."""
    if isinstance(marks, list):
        return marks[::2]
    ends_a_period = [number % marks == 0 for number in range(1, letters, 2)]  # Megatron numbers its layers from 1
    if name == "no_rope_freq":
        return [int(ends) for ends in ends_a_period]
    return [int(not ends) for ends in ends_a_period]


def _is_stock_spec(spec: object) -> bool:
    """Whether it names a module of megatron-core's own."""
    if not isinstance(spec, list) or not spec:
        return False
    return isinstance(spec[0], str) and spec[0].startswith("megatron.core.")


def _pattern(params: Params, stages: list[Stage]) -> str:
    """The letters of each stage's layers, and then those of each MTP layer."""
    chunks = []
    for stage in stages:
        chunks.append("".join(params.decoder[number].module.letter for number in stage.layers))
    parts = ["|".join(chunks)]
    for _, *inner_sites in params.mtp:
        parts.append("".join(site.module.letter for site in inner_sites))
    return "/".join(parts)
