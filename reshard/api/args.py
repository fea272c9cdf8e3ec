"""reshard.args"""

import dataclasses
import shlex
from collections.abc import Mapping
from typing import Any, Unpack

from reshard import gaps
from reshard.api.options import Options, parse
from reshard.api.results import Flags
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.record import recorded_accepts
from reshard.errors import InputError, ReshardError
from reshard.formats.megatron import builds
from reshard.formats.megatron.args.flags import flags
from reshard.formats.megatron.args.gaps import of_mtp_name, of_target
from reshard.formats.megatron.args.loading import loading_args
from reshard.formats.megatron.args.locating import STOP_IF_MISSING
from reshard.formats.megatron.args.training import router_args
from reshard.formats.megatron.common_state import caveats
from reshard.formats.megatron.format import TORCH_DIST
from reshard.formats.megatron.optimizer.job_args import resuming_args
from reshard.formats.registry import FORMATS, running_layout
from reshard.layout import Layout
from reshard.loaders import CORE, SLIME
from reshard.options.keywords import ArgsKeywords
from reshard.sources.locations import Location
from reshard.sources.open import SourceSpec


def args(ckpt: Location, **options: Unpack[ArgsKeywords]) -> Flags:
    """The Megatron-LM flags that load a checkpoint, at the layout given or else the one that it was saved at.

    `ckpt` may be a config.json alone.
    """
    return _flags(parse("args", ckpt, options))


def flags_for_report(asked: Options, checkpoint: SourceSpec, format: str, layout: Layout | None = None) -> str:
    """What `reshard args` says of a checkpoint that a job has written or checked. Empty unless it is Megatron's."""
    if format not in FORMATS or not FORMATS[format].ranks:
        return ""
    try:
        loading = parse("args", checkpoint.location, {"loader": asked.loader, "model_class": asked.model_class})
        return _flags(dataclasses.replace(loading, source=checkpoint, layout=layout)).command
    except ReshardError as error:  # the job itself is done, and its page must not be lost
        return f"error: {error}"


def _flags(asked: Options) -> Flags:
    asked.require_loader_of(TORCH_DIST)
    checkpoint = asked.source.open_for_plan()
    asked.require_rope_order_applies(checkpoint.format)
    if not checkpoint.model.arch.layers:
        checkpoint.model.require("megatron")
        raise InputError("Megatron-LM has no flags for a vision tower's sizes. Give a model that has a language part.")
    layout = running_layout(checkpoint, asked.layout)
    resuming, notes = resuming_args(checkpoint, layout)
    build = builds.to_load(checkpoint, asked.request.writing)
    settings = (
        loading_args(checkpoint, layout, build) | router_args(checkpoint.model, checkpoint.saved_run.args) | resuming
    )
    # Whichever tool holds the model alike, these flags are Megatron-LM's.
    started_by = build if build.loader == SLIME else build._replace(loader=CORE)
    differences = [*checkpoint.all_gaps, *of_target(checkpoint.model, started_by, settings, same_job=False)]
    differences += of_mtp_name(checkpoint.details.mtp_module, started_by)
    recorded = recorded_accepts(checkpoint.store)
    accepted = [*asked.request.accept, *recorded]
    gaps.require_accepted(differences, accepted)
    gaps.require_applicable(differences, asked.request.accept, recorded)
    place, place_notes = _locating_args(asked, checkpoint)
    argv = flags(settings) + flags(place)
    return Flags(
        flags=argv,
        command=shlex.join(argv),
        warnings=checkpoint.warnings + caveats(checkpoint.model) + notes + place_notes,
        differences=gaps.rows(differences, accepted),
        accepted=gaps.names(differences),
    )


def _locating_args(asked: Options, checkpoint: Checkpoint) -> tuple[Mapping[str, Any], list[str]]:
    """The arguments by which Megatron-LM finds these very weights, and their warnings."""
    loading = FORMATS[checkpoint.format].ranks
    if loading and not checkpoint.overlays and not checkpoint.unrunnable:
        pinned = asked.iteration is not None or asked.source.store.url == checkpoint.store.url
        return loading.locating_args(checkpoint.store, pinned)
    merging = "".join(f" and --{name}" for name in checkpoint.overlays)
    return STOP_IF_MISSING, [
        f"These flags describe the model. Convert it with --to megatron{merging}, then add --load."
    ]
