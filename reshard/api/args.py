"""reshard.args"""

import shlex
from typing import Unpack

from reshard.api.options import Location, PlacedOptions, check, layout_of
from reshard.api.results import Flags
from reshard.api.sides import running_layout
from reshard.api.sources import open_source, store_at
from reshard.errors import InputError
from reshard.formats.megatron.args.flags import flags
from reshard.formats.megatron.args.loading import loading_args
from reshard.formats.megatron.args.locating import STOP_IF_MISSING, locating_args
from reshard.formats.megatron.common_state import caveats
from reshard.formats.megatron.keys import mtp_name_warning
from reshard.formats.megatron.optimizer.resuming import resuming_args


def args(ckpt: Location, **options: Unpack[PlacedOptions]) -> Flags:
    """The Megatron-LM flags that load a checkpoint, at the layout given or else the one that it was saved at."""
    check(options, PlacedOptions)
    checkpoint = open_source(ckpt, options)
    if not checkpoint.model.arch.layers:
        raise InputError("Megatron-LM has no flags for a vision tower's sizes. Give a model that has a language part.")
    layout = running_layout(checkpoint, layout_of(options))
    resuming, notes = resuming_args(checkpoint, layout)
    argv = flags(loading_args(checkpoint, layout) | resuming)
    warnings = checkpoint.warnings + caveats(checkpoint.model.arch, checkpoint.model.origin.unmapped) + notes
    if module := checkpoint.details.get("mtp_module"):
        warnings.append(mtp_name_warning(module))
    if checkpoint.format.startswith("megatron") and not checkpoint.adapter:
        given = store_at(ckpt, options.get("src_options"), "source")
        pinned = options.get("iteration") is not None or given.url == checkpoint.store.url
        place, notes = locating_args(checkpoint.store, pinned)
    else:
        merging = " and --adapter" if checkpoint.adapter else ""
        place = STOP_IF_MISSING
        notes = [f"These flags describe the model. Convert it with --to megatron{merging}, then add --load."]
    argv += flags(place)
    return Flags(argv, shlex.join(argv), warnings + notes)
