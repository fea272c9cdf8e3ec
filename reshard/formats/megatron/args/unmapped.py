"""What a Megatron run knew or did that the model's config does not say."""

from collections.abc import Iterator, Mapping
from typing import Any

from reshard.blocks.saved_args import SavedArgs
from reshard.containers.unpickle import fields
from reshard.families import rope
from reshard.formats.checkpoint import Origin
from reshard.formats.megatron.args import known
from reshard.formats.megatron.args import read as saved
from reshard.formats.megatron.args.refused import REFUSED
from reshard.formats.megatron.args.run_config import RUN_CONFIG
from reshard.formats.megatron.args.write import computed_differently, rope_gaps, without_flags
from reshard.loaders import Build
from reshard.model import Arch

_WORDS = " ".join([known.MAPPED, *known.HARMLESS.values(), *REFUSED, *saved.mapped_arguments()]).split()
_NAMES = frozenset(word for word in _WORDS if not word.endswith("*"))
_PREFIXES = tuple(word[:-1] for word in _WORDS if word.endswith("*"))
_WHEN_OFF = frozenset(known.HARMLESS_WHEN_OFF.split())
_OF_A_SCALING = {*rope.KNOWN, "rope_type", "type", "mrope_section", "mrope_interleaved"}
_SPECS = ("spec", "hybrid_stack_spec", "transformer_layer_spec", "mtp_layer_spec")
_STOCK_SPECS = (
    "local",
    "megatron.core.models.gpt.",
    "megatron.bridge.models.gpt_provider.",
    "megatron.training.",
    "megatron.core.models.hybrid.",
    "megatron.bridge.models.hybrid.",
)


def origin(arch: Arch, build: Build, stock: bool, args: Mapping[str, Any], run_config: Mapping[str, Any]) -> Origin:
    """`run_config` is one that lies beside full args. Only it shows what a script set in code."""
    unknown = tuple(dict.fromkeys((*unmapped(args), *unmapped(run_config))))
    if not arch.layers:
        return Origin(unknown)
    gaps = [*saved.tolerated(arch, SavedArgs(args)).values(), *(computed_differently(arch, build) if stock else ())]
    if stock and "num_layers" in args:  # ms-swift 4 saves none, and builds the model from its config
        gaps += [gap for name, gap in without_flags(arch) if name not in args and name not in run_config]
        gaps += () if saved.is_as_transformers(SavedArgs(args)) else rope_gaps(arch)
    gaps += [f"by {RUN_CONFIG}, {phrase}." for phrase in saved.conflicts(arch, run_config)]
    return Origin(
        unknown, tuple(f"If Megatron trained these weights, the target computes otherwise: {g}" for g in gaps)
    )


def unmapped(args: Mapping[str, Any]) -> Iterator[str]:
    """The saved settings that may change the model, and that no config holds. None means that one was not given."""
    for name, value in args.items():
        if value is not None and not _accounted_for(str(name), value):
            yield str(name)
    for name, value in fields(args.get("rope_scaling")).items():
        if name not in _OF_A_SCALING and (name != "rope_theta" or value != args.get("rotary_base")):
            yield f"rope_scaling.{name}"


def _accounted_for(name: str, value: Any) -> bool:
    if name in _SPECS:
        first = value[0] if isinstance(value, list | tuple) and value else fields(value).get("_target_", value)
        return not value or (isinstance(first, str) and first.startswith(_STOCK_SPECS))
    if name in _WHEN_OFF:
        return not value
    if name == "rope_scaling":
        return isinstance(value, bool | dict)
    if name == "moe_router_load_balancing_type":  # the others choose experts in their own way
        kinds = value if isinstance(value, list | tuple) else [value]
        return all(kind in ("none", "aux_loss", "seq_aux_loss", "global_aux_loss") for kind in kinds)
    return name in _NAMES or name.startswith(_PREFIXES)
