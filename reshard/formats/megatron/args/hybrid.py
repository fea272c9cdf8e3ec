"""A HybridModel's arguments count attention and the MLP as a layer each. All other code sees a GPTModel's."""

import re
from collections.abc import Mapping
from typing import Any

from reshard.blocks.megatron import kinds
from reshard.blocks.saved_args import LETTERS, MAX_LAYERS, SavedArgs
from reshard.formats.megatron.params import Params
from reshard.layout import Stage, layout_string

PATTERN = "hybrid_layer_pattern"
_OLD_PATTERN = "hybrid_override_pattern"
SPEC = ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"]
_OF_THE_CLASS = (PATTERN, _OLD_PATTERN, "mtp_hybrid_override_pattern", "is_hybrid_model")
_OF_MIXERS = ("linear_attention_freq", "window_attn_skip_freq", "no_rope_freq")  # a mark for each layer
_PLACEMENT = re.compile(r"decoder_(first|last)_pipeline|account_for_.*_split|pipeline_model_parallel_layout")


def as_gpt(args: dict[str, Any]) -> dict[str, Any]:
    saved = SavedArgs(args)
    if not (pattern := saved.text(PATTERN) or saved.text(_OLD_PATTERN)):
        return args
    chunks = pattern.partition("/")[0].split("|")
    letters = "".join(chunks)
    known = "".join(kind.LETTER for kind in kinds())
    if not 0 < len(letters) <= MAX_LAYERS or set(letters) - set(known):
        raise saved.unsupported(PATTERN if saved.text(PATTERN) else _OLD_PATTERN, "a kind of layer that reshard lacks")
    unpaired = any(kind.UNPAIRED and set(kind.LETTER) & set(letters) for kind in kinds())
    step = 2 if not unpaired and re.fullmatch(r"([^E-][E-])+", letters) else 1
    layers = [letters[at : at + step] for at in range(0, len(letters), step)]
    found = {name: value for name, value in args.items() if name not in _OF_THE_CLASS}
    found |= {"num_layers": len(layers), LETTERS: " ".join(layers)}
    if set(letters) & {"E", "-"}:
        found["moe_layer_freq"] = [int("E" in layer) for layer in layers]
    for name in _OF_MIXERS:
        if (marks := saved.pattern(name, len(letters))) and step > 1:
            every = range(1, len(letters), step)  # Megatron numbers its layers from 1
            period = isinstance(marks, int) and [int((n % marks == 0) == (name == "no_rope_freq")) for n in every]
            found[name] = period or marks[::step]  # type: ignore[index]
    if len(chunks) > 1:
        found["pipeline_model_parallel_layout"] = layout_string([*map(len, chunks)], pattern.count("/"))
    spec = args.get("spec")
    return found | ({"spec": None} if isinstance(spec, list) and str(spec[:1]).startswith("['megatron.core.") else {})


def as_built(args: Mapping[str, Any], params: Params, stages: list[Stage]) -> dict[str, Any]:
    found = {name: value for name, value in args.items() if name != LETTERS}
    if not params.build.hybrid:
        return found
    sites = params.decoder
    chunks = ("".join(sites[number].held.letter for number in stage.layers) for stage in stages)
    mtp = ("".join(site.held.letter for site in inner) for _, *inner in params.mtp)
    found = {name: value for name, value in found.items() if not _PLACEMENT.match(name)}
    for name in _OF_MIXERS:
        if isinstance(found.get(name), list):
            found[name] = [found[name][site.layer] * (site.held.letter not in "E-") for site in sites]
    for one in params.blocks:
        found |= one.hybrid_args(args)
    if found.get("num_experts"):
        found["moe_layer_freq"] = [int(bool(site.held.expert)) for site in sites]
    return found | {
        "num_layers": len(sites),
        PATTERN: "/".join(["|".join(chunks), *mtp]),
        "spec": args.get("spec") or SPEC,
    }
