"""An architecture as Megatron-LM's arguments."""

from reshard.blocks.megatron import megatron_blocks
from reshard.blocks.settings import Args, write_all
from reshard.formats.megatron.args import trunk
from reshard.model import Arch


def megatron_args(arch: Arch) -> Args:
    """Everything that decides shapes and mathematics, as plain values. mup.py adds the constant factors."""
    args = write_all(trunk.SETTINGS, arch, trunk.computed_args(arch))
    written_kinds = set()
    for block in megatron_blocks(arch):
        if type(block) not in written_kinds:  # where a kind differs by layer, the block that changed it says how
            written_kinds.add(type(block))
            args |= write_all(block.SETTINGS, arch, block.computed_args())
    args.setdefault("num_experts", None)
    args["mtp_num_layers"] = arch.mtp_layers or None
    return args
