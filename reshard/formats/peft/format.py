"""PEFT's folders as a target."""

from reshard.engines import ENGINES
from reshard.formats.format import Format, TargetSigns
from reshard.formats.peft.read import CONFIG, FORMAT
from reshard.formats.peft.write import read_written, write

PEFT = Format(
    name=FORMAT,
    title="PEFT",
    detect=None,  # such a folder is no model, and is given with --adapter
    read=read_written,
    parallel=False,
    write=write,
    signs=TargetSigns(is_entry_file=lambda path: path == CONFIG),
    loaders=tuple(ENGINES),
    holds_adapter=True,
)
