"""The records of the other trainers' formats."""

import functools

from reshard.containers.dcp import INDEX
from reshard.formats.format import Format
from reshard.formats.trainers import automodel, dcp, deepspeed, megatron_fsdp, ranks, torchtitan, verl

_read_only = functools.partial(Format, is_entry_file=lambda path: False, parallel=False)

TRAINERS = (
    _read_only(verl.FORMAT, "verl", lambda files: any(map(ranks.VERL_RANK.fullmatch, files)), verl.read),
    _read_only(deepspeed.FORMAT, "DeepSpeed", deepspeed.detect, deepspeed.read),
    _read_only(automodel.FORMAT, "NeMo Automodel", automodel.detect, automodel.read),
    # The last three have the same files, and the reader tells them apart.
    _read_only(dcp.FORMAT, "DCP", lambda files: INDEX in files, dcp.read),
    _read_only(torchtitan.FORMAT, "torchtitan", lambda files: False, dcp.read),
    _read_only(megatron_fsdp.FORMAT, "Megatron FSDP", lambda files: False, dcp.read),
)
