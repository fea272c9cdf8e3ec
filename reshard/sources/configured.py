"""The checkpoint that a config.json stands for, in a command that reads no weight."""

import dataclasses

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.describe import with_mtp
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tensors import TOWER
from reshard.encodings.base import UndecodableError
from reshard.encodings.registry import quantised_like
from reshard.errors import InputError
from reshard.formats.hf.from_config import from_config
from reshard.formats.hf.read import described
from reshard.formats.megatron.optimizer.assumed import with_assumed_state
from reshard.storage import Reader


def as_configured(
    store: Reader, side_files: SideFiles, reading: ReadOptions, with_state: bool, to_fill: bool
) -> Checkpoint:
    """A release with this config, or `with_state`, a run's save with Adam's state.

    One `to_fill` lacks all that training may leave out: the MTP layers and the vision tower.
    """
    try:
        model = described(store, side_files.without_unsorted(side_files.unsorted), dict, reading)
    except UndecodableError as error:
        raise InputError(
            f"{error.form}, whose arrays reshard cannot work out from a config. Give the checkpoint with its weights, "
            "or the config of its unquantised release."
        ) from error
    if with_state:  # a run trains plain weights, however the release is quantised
        model = model._replace(config=quantised_like(model.config, {}))
    if to_fill:
        model = with_mtp(model, 0)
    checkpoint = from_config(model, reading, store)
    if reading.iteration is not None:
        checkpoint = dataclasses.replace(checkpoint, iteration=reading.iteration)
    if to_fill:
        trained = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(TOWER)}
        checkpoint = dataclasses.replace(checkpoint, tensors=trained)
    return with_assumed_state(checkpoint) if with_state else checkpoint
