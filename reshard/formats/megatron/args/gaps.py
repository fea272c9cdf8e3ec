"""What a loader of Megatron checkpoints computes otherwise than a model's config says."""

from collections.abc import Iterator, Mapping
from typing import Any

from reshard import gap_names
from reshard.blocks.megatron import When, block_gaps, megatron_blocks
from reshard.checkpoint.checkpoint import Description, Factors
from reshard.checkpoint.gaps import lost_keys, lost_settings
from reshard.config import ModelConfig
from reshard.formats.megatron.args import mup, table
from reshard.formats.megatron.args.trunk import ACTIVATIONS
from reshard.formats.megatron.padding import TOKEN_FLAGS
from reshard.formats.megatron.params import NEW_MTP_MODULE, OLD_MTP_MODULE
from reshard.gaps import Gap
from reshard.loaders import BRIDGE, CORE, LOADERS, SWIFT, VERL, Build
from reshard.model import Arch

_FROM_THE_CONFIG = (BRIDGE, SWIFT, VERL)  # these build the model in code, so they need no flag for a setting


def of_target(model: Description, build: Build, args: Mapping[str, Any], same_job: bool) -> list[Gap]:
    """How the model that the loader builds under these arguments differs from the source's.

    What the source's own run computed otherwise than its config is no difference while the loader does the same.
    `same_job` says that the script of that run will load it, since the user has named no other.
    """
    origin = model.origin
    of_loader = list(_of_loader(model, build))
    if not same_job:
        of_loader += _of_modules(model, build)
        of_loader += _hard_coded(model, build.loader)
    of_the_run = {gap.name for gap in origin.gaps}
    unchanged: set[str] = {gap.name for gap in of_loader if gap.name in of_the_run}
    unchanged.update(name for name in table.kept_arguments(megatron_blocks(model.arch)) if name in args)
    unchanged.update(TOKEN_FLAGS)  # the job's own script names its tokenizer
    if not args.get(mup.ON) and origin.from_a_run:  # like the run, the target leaves the multipliers out
        unchanged.update(mup.GAP_NAMES)
    gaps = [gap for gap in dict.fromkeys((*of_loader, *origin.gaps)) if gap.name not in unchanged]
    lost = [name for name in origin.unmapped if name not in args]
    return gaps + lost_settings("Megatron-LM's flags", lost)


def trained_without_multipliers(model: Description, saved: Mapping[str, Any]) -> bool:
    """Whether the source's run applied none of those that its config has."""
    unapplied = any(gap.name in mup.GAP_NAMES for gap in model.origin.gaps)
    return unapplied and not saved.get(mup.ON) and "softmax_scale" not in saved


def of_mtp_name(stored: str | None, build: Build) -> list[Gap]:
    """The gap of rank files that name the layer inside MTP `stored`, where the loader looks for another name."""
    loader = LOADERS[build.loader]
    wanted = OLD_MTP_MODULE if loader.old_mtp_name else NEW_MTP_MODULE
    if stored in (None, wanted):
        return []
    sentence = (
        f"These rank files name the layer inside MTP {stored}. Today's {loader.title} looks for {wanted}, and would "
        "leave it random. Convert them with --to megatron."
    )
    return [Gap(gap_names.MTP_MODULE, sentence)]


def _of_loader(model: Description, build: Build) -> Iterator[Gap]:
    """What the loader computes otherwise, with the modules that the model has."""
    arch = model.arch
    if not arch.layers:
        return
    of_core = model.family.in_core or model.family_name is None
    if of_core and build.loader not in _FROM_THE_CONFIG:
        yield from block_gaps(arch, When.COMMAND_LINE)
    if model.family_name is None:  # its arguments are carried as they are
        return
    yield from block_gaps(arch, When.LOADERS_MODEL, build)
    if model.family.in_core:
        yield from computed_differently(arch, build)
        if build.loader != SWIFT:  # it has transformers compute the positions
            yield from rope_gaps(arch)
    else:
        yield from in_every_family(arch, build)


def _hard_coded(model: Description, loader: str) -> Iterator[Gap]:
    """The settings that the loader does not take from the config, where this model has other values."""
    if not model.arch.layers:
        return
    config = ModelConfig(model.config).language
    for setting in model.family.hard_coded.get(LOADERS[loader].builds_with or loader, ()):
        if not setting.holds(config, model.arch):
            built = f"{LOADERS[loader].title} builds every {model.family.model_type} with {setting.built_with}"
            yield Gap(setting.name, f"{built}. This model's config does not fit that.")


def _of_modules(model: Description, build: Build) -> Iterator[Gap]:
    """Modules that the model has and the loader does not build, or the other way round."""
    arch = model.arch
    if model.family_name is None:
        return
    yield from lost_keys("Megatron", model)
    yield from block_gaps(arch, When.NEWEST_MODULES, build)
    if model.origin.factors != Factors() and build.loader in _FROM_THE_CONFIG:
        yield Gap(
            gap_names.USE_MUP,
            f"The run has muP factors that its config lacks, and {LOADERS[build.loader].title} builds the model from "
            "that config. Export it with --to hf, which folds them into the weights, and convert that.",
        )
    if arch.labels and build.loader in (CORE, BRIDGE):
        yield Gap(
            gap_names.NUM_LABELS,
            f"The output layer gives {arch.labels} labels, and {LOADERS[build.loader].title} would take it for the "
            "first rows of a vocabulary. ms-swift, slime and verl build such a head: name yours with --loader.",
        )


def rope_gaps(arch: Arch) -> list[Gap]:
    """What a job avoids if it has transformers compute the positions."""
    return block_gaps(arch, When.MEGATRON_ROPE)


def in_every_family(arch: Arch, build: Build) -> Iterator[Gap]:
    """What a loader computes otherwise than the config says, even where it has a model of its own for the family."""
    if not arch.causal:
        yield Gap(
            gap_names.IS_CAUSAL,
            "is_causal is off, so each token sees the later ones, but Megatron's GPT model always hides them.",
        )
    yield from block_gaps(arch, When.EVERY_FAMILY, build)


def computed_differently(arch: Arch, build: Build) -> Iterator[Gap]:
    """What no Megatron job computes as the config says, RoPE aside."""
    yield from mup.gaps(arch)
    yield from in_every_family(arch, build)
    if arch.activation not in ("silu", "swish", *ACTIVATIONS):
        yield Gap(
            gap_names.HIDDEN_ACT,
            f"hidden_act is {arch.activation!r}, but Megatron-LM has no flag for that gate and uses SiLU.",
        )
    beyond_qkv = [arch.out_bias, arch.mlp_bias]
    if arch.moe_layers:
        beyond_qkv.append(arch.router_bias)
    if any(beyond_qkv) and not (arch.qkv_bias and all(beyond_qkv)):
        yield Gap(
            gap_names.LINEAR_BIASES,
            "Only some linear layers have a bias, but Megatron gives one to all of them, or to q, k and v alone.",
        )
    yield from block_gaps(arch, When.ALWAYS, build)
