"""reshard.args"""

import shlex
from typing import Unpack

from reshard.api.options import Location, PlacedOptions, check, layout_of
from reshard.api.results import Flags
from reshard.api.sides import running_layout
from reshard.api.sources import open_source
from reshard.errors import InputError
from reshard.formats.megatron.common_state import caveats
from reshard.formats.megatron.flags import flags
from reshard.formats.megatron.folder import ITERATION_FOLDER
from reshard.formats.megatron.keys import mtp_name_warning
from reshard.formats.megatron.loading import loading_args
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
    warnings = checkpoint.warnings + caveats(checkpoint.model.arch) + notes
    if module := checkpoint.details.get("mtp_module"):
        warnings.append(mtp_name_warning(module))
    run, _, folder = checkpoint.store.url.rpartition("/")
    if not checkpoint.format.startswith("megatron"):
        warnings.append("These flags describe the model. Convert it with --to megatron, then add --load.")
    elif not ITERATION_FOLDER.fullmatch(folder):
        warnings.append(f"Megatron-LM needs a tracker and an iter_ folder, which {folder} is not. Convert it first.")
    else:
        argv += ["--load", run]
        if options.get("iteration") is not None:
            argv += ["--ckpt-step", str(options["iteration"])]
    return Flags(argv, shlex.join(argv), warnings)
