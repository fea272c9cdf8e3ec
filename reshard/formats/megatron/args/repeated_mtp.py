"""One stored MTP layer that a run applies at several depths. Megatron counts the depths, and all else the layer."""

import re
from collections.abc import Mapping
from typing import Any

from reshard.blocks.saved_args import MAX_LAYERS, SavedArgs
from reshard.layout import expand

REPEATED = "mtp_use_repeated_layer"
_LAYOUT = "pipeline_model_parallel_layout"
_PATTERN = "hybrid_layer_pattern"


def depths(run: Mapping[str, Any]) -> int:
    """How often the run applied its one layer, or 0 if it repeated none."""
    saved = SavedArgs(run)
    return saved.count("mtp_num_layers", MAX_LAYERS) if saved.flag(REPEATED) else 0


def by_stored_layers(layout: str, run: Mapping[str, Any]) -> str:
    """A run's pipeline layout, with one m for the repeated layer."""
    if depths(run) <= 1:
        return layout
    return re.sub("m+", "m", "|".join(expand(layout)))


def by_depths(args: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, Any]:
    """These arguments, which count stored layers, repeating the layer as the source's run did."""
    repeated = dict(args)
    count = depths(run)
    if not count:
        return repeated
    if args.get("mtp_num_layers") != 1:  # the layer was dropped
        return repeated | {REPEATED: False}
    repeated |= {REPEATED: True, "mtp_num_layers": count}
    if args.get(_LAYOUT):
        repeated[_LAYOUT] = "|".join(expand(args[_LAYOUT])).replace("m", "m" * count)
    if args.get(_PATTERN):
        decoder, _, layer = args[_PATTERN].partition("/")
        repeated[_PATTERN] = decoder + f"/{layer}" * count
    return repeated
