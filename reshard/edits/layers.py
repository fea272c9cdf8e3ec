"""--layers: some of a model's layers, renumbered."""

import copy
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from reshard.blocks import kinds
from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.checkpoint.describe import with_mtp
from reshard.checkpoint.gaps import heeded_keys, setting_names
from reshard.checkpoint.inventory import MTP_DROPPED
from reshard.config import ModelConfig
from reshard.edits.common import Config, expressing, require_family, restated
from reshard.edits.fill import mtp_part
from reshard.edits.renumbering import with_lists_renumbered, with_tensors_renumbered
from reshard.errors import InputError
from reshard.families.unmapped import HARMLESS
from reshard.gaps import Gap
from reshard.model import Arch, field_type, layer_tensors

_OF_EXPERTS = [
    *("experts", "top_k", "expert_ffn", "shared_ffn", "shared_gate", "router_bias", "score_bias", "scoring"),
    *("normalise_top_k", "groups", "top_groups", "routed_scale", "moe.latent"),
]
_NOT_BY_LAYER = re.compile(r"architectures|mtp_.*|.*_(ids?|section)")


def cut(source: Checkpoint, chosen: Sequence[int]) -> Checkpoint:
    """MTP layers are numbered on from the decoder's."""
    require_family(source, "--layers")
    model = source.model
    arch = source.model.arch
    own = [number for number in chosen if number < arch.layers]
    mtp = len(chosen) - len(own)
    numbers = {old: new for new, old in enumerate(chosen)}
    if not own or mtp > arch.mtp_layers or [*chosen[len(own) :]] != [*range(arch.layers, arch.layers + mtp)]:
        more = f" Its MTP layers count on from {arch.layers}, and can follow in order." if arch.mtp_layers else ""
        raise InputError(f"--layers must name some of the layers 0 to {arch.layers - 1} of {source.store.url}.{more}")
    _require_same_numbers(model, own)
    _require_leaders(arch, own)
    model = with_mtp(with_lists_renumbered(source, numbers).model, mtp)
    wanted = model.arch.replace(_renumbered(arch, own))
    # A config may have no place for what no layer uses.
    idle = ["window"] * (not wanted.window_layers) + _OF_EXPERTS * (not wanted.moe_layers) + ["mtp.mlp"] * (not mtp)
    config, why = expressing(model.family, _cut_config(model.config, arch, own, numbers), wanted, idle)
    if why or any(layer_tensors(wanted, new) != layer_tensors(arch, old) for old, new in numbers.items()):
        raise InputError(
            f"No {model.family.model_type} config describes these --layers. {why or 'Their shapes would change.'} "
            "Choose layers that keep the model's pattern."
        )
    read = model.family.read(config)
    model = model._replace(arch=wanted.replace({name: read.get(name) for name in (*idle, "unmapped")}), config=config)
    left = [number for number in range(len(arch.stack)) if number not in numbers]
    dropped = {
        "layers that --layers leaves out": [f"layers.{number}" for number in left if number < arch.layers],
        MTP_DROPPED: [f"layers.{number}" for number in left if number >= arch.layers],
    }
    made = restated(with_tensors_renumbered(source, numbers), model)
    made.dropped = made.dropped | {rule: keys for rule, keys in dropped.items() if keys}
    made.filled = [part for part in made.filled if part not in map(mtp_part, left)]
    return made if len(own) == arch.layers else _with_doubts(made, arch)


def _require_same_numbers(model: Description, own: list[int]) -> None:
    numbered = model.family.numbered
    if numbered is None:
        return
    count = numbered.count(model.arch)
    for new, old in enumerate(own[:count]):
        if new != old:
            remedy = "" if count >= model.arch.layers else f", up to layer {count - 1}"
            raise InputError(
                f"--layers would make layer {old} layer {new}, where it would compute something else: in "
                f"{model.family.model_type}, {numbered.why}. Keep layers from 0 on with none left out{remedy}."
            )


def _require_leaders(arch: Arch, own: list[int]) -> None:
    """A follower reuses what the nearest earlier layer that is no follower has computed."""
    for field in _fields(arch, "FOLLOWERS"):
        followers = arch.get(field)
        kind = kinds()[field.partition(".")[0]]
        for number in own:
            if number not in followers or not any(isinstance(block, kind) for block in arch.stack[number]):
                continue
            leader = max(earlier for earlier in range(number) if earlier not in followers)
            if leader not in own:
                raise InputError(
                    f"Layer {number} reuses what layer {leader} computes for {kind.title}, and --layers leaves that "
                    f"out. Keep layer {leader} too, or leave out layer {number}."
                )


def _with_doubts(made: Checkpoint, whole: Arch) -> Checkpoint:
    """Tell of the settings that reshard does not know, and that may go by layer. Only one that is read is a gap."""
    unknown = made.model.arch.unmapped
    left = [name for name, value in unknown.items() if "layer" in name and value == whole.unmapped.get(name)]
    taken = [name for name, value in unknown.items() if value != whole.unmapped.get(name, value)]
    heeded = heeded_keys(made.model)
    gaps = [
        Gap(name[:80], f"--layers cannot tell if the model reads {name[:80]!r} by layer.")
        for name in left + taken
        if name in heeded
    ]
    notes = []
    if ignored := [name for name in left if name not in heeded]:
        notes.append(f"--layers left {setting_names(ignored)} in the config. transformers ignores it.")
    if ignored := [name for name in taken if name not in heeded]:
        notes.append(f"--layers cut {setting_names(ignored)} as if by layer. transformers ignores it.")
    if "auto_map" in unknown:
        gaps.append(Gap("auto_map", "--layers cannot tell if the model's own code goes by a layer's number."))
    for name in made.model.origin.unmapped:
        if "layer" in name or isinstance(made.saved_run.args.get(name), list):
            gaps.append(Gap(name[:80], f"The checkpoint was saved with {name[:80]!r}, which --layers cannot follow."))
    return dataclasses.replace(made, gaps=[*made.gaps, *gaps], warnings=[*made.warnings, *notes])


def _fields(arch: Arch, trait: str) -> list[str]:
    return [
        name for name in arch.block_fields if name.partition(".")[2] in getattr(kinds()[name.partition(".")[0]], trait)
    ]


def _renumbered(arch: Arch, own: list[int]) -> dict[str, Any]:
    lists = [name for name in arch.values() if field_type(name) == tuple[int, ...]]
    return {
        **{name: tuple(new for new, old in enumerate(own) if old in arch.get(name)) for name in lists},
        **{name: tuple(arch.get(name)[old] for old in own) for name in _fields(arch, "BY_LAYER")},
        **{name: sum(old < arch.get(name) for old in own) for name in _fields(arch, "FIRST_LAYERS")},
        "layers": len(own),
    }


def _cut_config(config: Config, arch: Arch, own: list[int], numbers: dict[int, int]) -> Config:
    config = copy.deepcopy(config)
    text = ModelConfig(config).language
    for part in (config, text) if text is not config else (config,):
        for key, value in part.items():
            if (
                isinstance(value, list)
                and len(value) - arch.layers in (0, 1, arch.mtp_layers)
                and not (key in HARMLESS or _NOT_BY_LAYER.fullmatch(key))
            ):
                part[key] = [value[old] for old in own] + value[arch.layers :]
            elif isinstance(value, dict) and "layer" in key and all(map(str.isdecimal, value)):
                part[key] = {str(numbers[int(old)]): held for old, held in value.items() if int(old) in numbers}
            elif key == "hybrid_override_pattern" and isinstance(value, str) and len(value) == arch.layers:
                part[key] = "".join(value[old] for old in own)
            elif key == "num_hidden_layers":
                part[key] = len(own)
            elif key in ("first_k_dense_replace", "num_hash_layers") and type(value) is int:  # engines go by these
                part[key] = sum(old < value for old in own)
    return config
