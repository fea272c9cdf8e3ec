"""What a Megatron run computed that the model's config does not say."""

from collections.abc import Mapping
from typing import Any

from reshard.blocks.saved_args import SavedArgs
from reshard.formats.checkpoint import Origin
from reshard.formats.megatron.args import read as saved
from reshard.formats.megatron.args.run_config import RUN_CONFIG
from reshard.formats.megatron.args.unmapped import unmapped
from reshard.formats.megatron.args.write import computed_differently, rope_gaps, without_flags
from reshard.gaps import Gap
from reshard.loaders import Build
from reshard.model import Arch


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
        unknown,
        tuple(Gap("trained", f"The target computes otherwise: {g}") for g in gaps),
    )
