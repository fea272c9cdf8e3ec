"""--layers: some of a model's layers, renumbered."""

import copy
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from reshard import gap_names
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
    """The model with only these layers. MTP layers are numbered on from the decoder's."""
    require_family(source, "--layers")
    arch = source.model.arch
    kept = [number for number in chosen if number < arch.layers]
    _require_layers_of(source, kept, chosen[len(kept) :])
    _require_separable(arch, kept)
    _require_same_numbers(source.model, kept)
    _require_leaders(arch, kept)
    numbers = {old: new for new, old in enumerate(chosen)}
    model = _cut_model(with_lists_renumbered(source, numbers).model, kept, numbers, len(chosen) - len(kept))
    shorter = restated(with_tensors_renumbered(source, numbers), model)
    left_out = [number for number in range(len(arch.stack)) if number not in numbers]
    dropped = {
        "layers that --layers leaves out": [f"layers.{number}" for number in left_out if number < arch.layers],
        MTP_DROPPED: [f"layers.{number}" for number in left_out if number >= arch.layers],
    }
    shorter.dropped = shorter.dropped | {rule: keys for rule, keys in dropped.items() if keys}
    shorter.filled = [part for part in shorter.filled if part not in map(mtp_part, left_out)]
    if len(kept) == arch.layers:
        return shorter
    return _with_doubts(shorter, arch)


def _require_layers_of(source: Checkpoint, kept: list[int], rest: Sequence[int]) -> None:
    """Some of the decoder's layers must be kept, and the rest must be the first MTP layers."""
    arch = source.model.arch
    mtp_layers = list(range(arch.layers, arch.layers + arch.mtp_layers))
    if kept and list(rest) == mtp_layers[: len(rest)]:
        return
    message = f"--layers must name some of the layers 0 to {arch.layers - 1} of {source.store.url}."
    if arch.mtp_layers:
        message += f" Its MTP layers count on from {arch.layers}, and can follow in order."
    raise InputError(message)


def _require_separable(arch: Arch, kept: list[int]) -> None:
    spanning = [block.title for block in arch.blocks if block.spans_layers]
    if spanning and len(kept) < arch.layers:
        raise InputError(f"This model's {spanning[0]} tie its layers to each other. Leave out --layers.")


def _cut_model(model: Description, kept: list[int], numbers: dict[int, int], mtp_layers: int) -> Description:
    arch = model.arch
    model = with_mtp(model, mtp_layers)
    wanted = model.arch.replace(_renumbered(arch, kept))
    idle = _idle_fields(wanted, mtp_layers)
    config, why = expressing(model.family, _cut_config(model.config, arch, kept, numbers), wanted, idle)
    if not why and any(layer_tensors(wanted, new) != layer_tensors(arch, old) for old, new in numbers.items()):
        why = "Their shapes would change."
    if why:
        raise InputError(
            f"No {model.family.model_type} config describes these --layers. {why} "
            "Choose layers that keep the model's pattern."
        )
    described = model.family.read(config)
    from_config = {name: described.get(name) for name in (*idle, "unmapped")}
    return model._replace(arch=wanted.replace(from_config), config=config)


def _idle_fields(arch: Arch, mtp_layers: int) -> list[str]:
    """Those that no layer uses, for which a config may have no place."""
    idle = []
    if not arch.window_layers:
        idle.append("window")
    if not arch.moe_layers:
        idle += _OF_EXPERTS
    if not mtp_layers:
        idle.append("mtp.mlp")
    return idle


def _require_same_numbers(model: Description, kept: list[int]) -> None:
    numbered = model.family.numbered
    if numbered is None:
        return
    if numbered.whole and len(kept) < model.arch.layers:
        raise InputError(
            "--layers cannot leave out a layer of the decoder, since the rest would compute something else: in "
            f"{model.family.model_type}, {numbered.why}. Keep them all."
        )
    count = numbered.count(model.arch)
    for new, old in enumerate(kept[:count]):
        if new != old:
            remedy = "" if count >= model.arch.layers else f", up to layer {count - 1}"
            raise InputError(
                f"--layers would make layer {old} layer {new}, where it would compute something else: in "
                f"{model.family.model_type}, {numbered.why}. Keep layers from 0 on with none left out{remedy}."
            )


def _require_leaders(arch: Arch, kept: list[int]) -> None:
    """A follower reuses what the nearest earlier layer that is no follower has computed."""
    for field in _fields(arch, "FOLLOWERS"):
        followers = arch.get(field)
        kind = kinds()[field.partition(".")[0]]
        for number in kept:
            if number not in followers or not any(isinstance(block, kind) for block in arch.stack[number]):
                continue
            leader = max(earlier for earlier in range(number) if earlier not in followers)
            if leader not in kept:
                raise InputError(
                    f"Layer {number} reuses what layer {leader} computes for {kind.title}, and --layers leaves that "
                    f"out. Keep layer {leader} too, or leave out layer {number}."
                )


def _with_doubts(shorter: Checkpoint, whole: Arch) -> Checkpoint:
    """Tell of the settings that reshard does not know, and that may go by layer. Only one that is read is a gap."""
    unknown = shorter.model.arch.unmapped
    untouched = [name for name, value in unknown.items() if "layer" in name and value == whole.unmapped.get(name)]
    shortened = [name for name, value in unknown.items() if value != whole.unmapped.get(name, value)]
    heeded = heeded_keys(shorter.model)
    gaps = []
    for name in untouched + shortened:
        if name in heeded:
            sentence = f"--layers cannot tell if the model reads {name[:80]!r} by layer."
            gaps.append(Gap(gap_names.of_setting(name), sentence))
    if "auto_map" in unknown:
        gaps.append(Gap(gap_names.AUTO_MAP, "--layers cannot tell if the model's own code goes by a layer's number."))
    for name in shorter.model.origin.unmapped:
        if "layer" in name or isinstance(shorter.saved_run.args.get(name), list):
            sentence = f"The checkpoint was saved with {name[:80]!r}, which --layers cannot follow."
            gaps.append(Gap(gap_names.of_setting(name), sentence))
    warnings = []
    if ignored := [name for name in untouched if name not in heeded]:
        warnings.append(f"--layers left {setting_names(ignored)} in the config. transformers ignores it.")
    if ignored := [name for name in shortened if name not in heeded]:
        warnings.append(f"--layers cut {setting_names(ignored)} as if by layer. transformers ignores it.")
    return dataclasses.replace(shorter, gaps=shorter.gaps + gaps, warnings=shorter.warnings + warnings)


def _fields(arch: Arch, trait: str) -> list[str]:
    """The fields that their blocks list under this class variable."""
    names = []
    for name in arch.block_fields:
        block, _, field = name.partition(".")
        if field in getattr(kinds()[block], trait):
            names.append(name)
    return names


def _renumbered(arch: Arch, kept: list[int]) -> dict[str, Any]:
    """The new value of each field that goes by layer."""
    values: dict[str, Any] = {}
    for name in arch.values():
        if field_type(name) == tuple[int, ...]:  # some layers' numbers, unless its block says otherwise below
            values[name] = tuple(new for new, old in enumerate(kept) if old in arch.get(name))
    for name in _fields(arch, "BY_LAYER"):
        values[name] = tuple(arch.get(name)[old] for old in kept)
    for name in _fields(arch, "FIRST_LAYERS"):
        values[name] = _count_below(kept, arch.get(name))
    values["layers"] = len(kept)
    return values


def _count_below(kept: list[int], limit: int) -> int:
    return len([old for old in kept if old < limit])


def _cut_config(config: Config, arch: Arch, kept: list[int], numbers: dict[int, int]) -> Config:
    config = copy.deepcopy(config)
    parts = [config]
    if ModelConfig(config).language_key:
        parts.append(ModelConfig(config).language)
    for part in parts:
        for key, value in part.items():
            part[key] = _cut_value(key, value, arch, kept, numbers)
    return config


def _cut_value(key: str, value: Any, arch: Arch, kept: list[int], numbers: dict[int, int]) -> Any:
    if _has_an_item_for_each_layer(key, value, arch):
        return [value[old] for old in kept] + value[arch.layers :]
    if isinstance(value, dict) and "layer" in key and all(map(str.isdecimal, value)):
        return {str(numbers[int(old)]): item for old, item in value.items() if int(old) in numbers}
    if key == "hybrid_override_pattern" and isinstance(value, str) and len(value) == arch.layers:
        return "".join(value[old] for old in kept)
    if key == "num_hidden_layers":
        return len(kept)
    if key in ("first_k_dense_replace", "num_hash_layers") and type(value) is int:  # engines go by these
        return _count_below(kept, value)
    return value


def _has_an_item_for_each_layer(key: str, value: Any, arch: Arch) -> bool:
    """Such a list may go on with an item for each MTP layer, or with one for all of them."""
    if not isinstance(value, list) or key in HARMLESS or _NOT_BY_LAYER.fullmatch(key):
        return False
    return len(value) - arch.layers in (0, 1, arch.mtp_layers)
