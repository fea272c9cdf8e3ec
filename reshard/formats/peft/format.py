"""PEFT's folders as a target."""

from reshard.engines import ENGINES
from reshard.formats.format import Format
from reshard.formats.peft.read import CONFIG, FORMAT
from reshard.formats.peft.write import read_written, write

PEFT = Format(
    name=FORMAT,
    title="PEFT",
    detect=lambda files: False,  # as a source, such a folder is given with --adapter
    read=read_written,
    is_entry_file=lambda path: path == CONFIG,
    parallel=False,
    write=write,
    loaders=tuple(ENGINES),
    holds_adapter=True,
)
