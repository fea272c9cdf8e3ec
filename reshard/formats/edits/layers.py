"""--layers: some of a model's layers, renumbered."""

import copy
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from reshard.blocks import kinds
from reshard.encodings.base import settings
from reshard.errors import InputError, some
from reshard.families.unmapped import HARMLESS
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.describe import with_mtp
from reshard.formats.edits.common import Config, expressing, renamed, require_family, restated, text_part
from reshard.formats.stored import MTP_DROPPED
from reshard.formats.unmapped import setting_names
from reshard.model import Arch, field_type, layer_tensors

# In a logical name, a Hugging Face key or a pattern for one. A tower's layers are its own, and so are mtp.layers.
_NUMBER = re.compile(r"^(?!.*(?:visi|visual|audio|mtp\\?\.layers|projector))(.*?\blayers\\?\.)([0-9]+)(?![0-9])")
_OF_EXPERTS = [
    *("experts", "top_k", "expert_ffn", "shared_ffn", "shared_gate", "router_bias", "score_bias", "scoring"),
    *("normalise_top_k", "groups", "top_groups", "routed_scale", "moe.latent"),
]
_NOT_BY_LAYER = re.compile(r"architectures|mtp_.*|.*_(ids?|section)")


def cut(source: Checkpoint, chosen: Sequence[int]) -> Checkpoint:
    """MTP layers are numbered on from the decoder's."""
    require_family(source, "--layers")
    model, arch = source.model, source.model.arch
    own = [number for number in chosen if number < arch.layers]
    mtp, numbers = len(chosen) - len(own), {old: new for new, old in enumerate(chosen)}
    if not own or mtp > arch.mtp_layers or [*chosen[len(own) :]] != [*range(arch.layers, arch.layers + mtp)]:
        more = f" Its MTP layers count on from {arch.layers}, and can follow in order." * bool(arch.mtp_layers)
        raise InputError(f"--layers must name some of the layers 0 to {arch.layers - 1} of {source.store.url}.{more}")
    if orphans := [n for field in _fields(arch, "FOLLOWERS") for n in own[:1] if n in arch.get(field)]:
        raise InputError(f"Layer {orphans[0]} reuses what an earlier one computes, so --layers cannot start with it.")
    model = with_mtp(model, mtp)
    wanted = model.arch.replace(_renumbered(arch, own))
    # A config may have no place for what no layer uses.
    idle = ["window"] * (not wanted.window_layers) + _OF_EXPERTS * (not wanted.moe_layers) + ["mtp.mlp"] * (not mtp)
    config, why = expressing(model.family, _cut_config(model.config, arch, own, numbers), wanted, idle)
    if why or any(layer_tensors(wanted, new) != layer_tensors(arch, old) for old, new in numbers.items()):
        raise InputError(
            f"No {model.family.model_type} config describes these --layers. {why or 'Their shapes would change.'} "
            "Choose layers that keep the model's pattern."
        )
    files = model.side_files if settings(config) == settings(model.config) else model.side_files.unvouched()
    read = model.family.read(config)
    unmapped = read.unmapped
    model = model._replace(
        arch=wanted.replace({name: read.get(name) for name in (*idle, "unmapped")}), config=config, side_files=files
    )
    doubtful = [name for name, value in unmapped.items() if "layer" in name and value == arch.unmapped.get(name)]
    notes = [f"--layers left {setting_names(doubtful)} in the config, which reshard does not know."] * bool(doubtful)
    taken = [name for name, value in unmapped.items() if value != arch.unmapped.get(name, value)]
    if taken:
        notes.append(f"--layers cut {setting_names(taken)} as if by layer, though reshard does not know it. Check it.")
    left = [f"layers.{number}" for number in range(len(arch.stack)) if number not in numbers]
    dropped = {
        "layers that --layers leaves out": left[: arch.layers - len(own)],
        MTP_DROPPED: left[arch.layers - len(own) :],
    }
    made = restated(renamed(source, lambda name: _renamed(name, numbers)), model, *notes)
    return dataclasses.replace(made, dropped=made.dropped | {rule: keys for rule, keys in dropped.items() if keys})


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
    text = text_part(config)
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
            elif key == "quantization_config":
                part[key] = _modules(value, numbers)
    return config


def _modules(value: Any, numbers: dict[int, int]) -> Any:
    """A quantisation's settings, with the modules that they list renumbered."""
    if isinstance(value, dict):
        return {new: _modules(inner, numbers) for key, inner in value.items() if (new := _renamed(key, numbers))}
    if not isinstance(value, list):
        return value
    if ranged := [
        n for n in value if isinstance(n, str) and re.search(r"layers\\?\.([0-9]*[(\[](\?:)?[0-9]|[0-9]+[*?])", n)
    ]:
        raise InputError(
            f"--layers cannot renumber the pattern {some(ranged)} of the quantisation. Convert with --dtype bf16 first."
        )
    return [
        _renamed(n, numbers) if isinstance(n, str) else n
        for n in value
        if not isinstance(n, str) or _renamed(n, numbers)
    ]


def _renamed(name: str, numbers: dict[int, int]) -> str | None:
    if not (found := _NUMBER.match(name)):
        return name
    return f"{found[1]}{numbers[int(found[2])]}{name[found.end() :]}" if int(found[2]) in numbers else None
