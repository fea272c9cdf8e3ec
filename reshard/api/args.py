"""reshard.args"""

import shlex
from typing import Unpack

from reshard import gaps
from reshard.api.options import parse
from reshard.api.results import Flags
from reshard.checkpoint.record import recorded_accepts
from reshard.errors import InputError
from reshard.formats.megatron import builds
from reshard.formats.megatron.args.flags import flags
from reshard.formats.megatron.args.gaps import of_mtp_name, of_target
from reshard.formats.megatron.args.loading import loading_args
from reshard.formats.megatron.args.locating import STOP_IF_MISSING
from reshard.formats.megatron.args.training import router_args
from reshard.formats.megatron.common_state import caveats
from reshard.formats.megatron.format import TORCH_DIST
from reshard.formats.megatron.optimizer.resuming import resuming_args
from reshard.formats.registry import FORMATS, running_layout
from reshard.loaders import CORE, SLIME
from reshard.options.table import ArgsKeywords
from reshard.sources.locations import Location


def args(ckpt: Location, **options: Unpack[ArgsKeywords]) -> Flags:
    """The Megatron-LM flags that load a checkpoint, at the layout given or else the one that it was saved at."""
    asked = parse("args", ckpt, options)
    asked.require_loader_of(TORCH_DIST)
    checkpoint = asked.source.open()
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
    found = [*checkpoint.all_gaps, *of_target(checkpoint.model, started_by, settings, same_job=False)]
    found += of_mtp_name(checkpoint.details.mtp_module, started_by)
    recorded = recorded_accepts(checkpoint.store)
    accepted = [*asked.request.accept, *recorded]
    gaps.require_accepted(found, accepted)
    gaps.require_applicable(found, asked.request.accept, recorded)
    argv = flags(settings)
    warnings = checkpoint.warnings + caveats(checkpoint.model) + notes
    if (loading := FORMATS[checkpoint.format].ranks) and not checkpoint.overlays:
        pinned = asked.source.reading.iteration is not None or asked.source.store.url == checkpoint.store.url
        place, notes = loading.locating_args(checkpoint.store, pinned)
    else:
        merging = "".join(f" and --{name}" for name in checkpoint.overlays)
        place = STOP_IF_MISSING
        notes = [f"These flags describe the model. Convert it with --to megatron{merging}, then add --load."]
    argv += flags(place)
    return Flags(argv, shlex.join(argv), warnings + notes, gaps.rows(found, accepted), gaps.names(found))
