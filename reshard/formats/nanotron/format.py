"""The record of nanotron's format."""

import re

from reshard.checkpoint.side_files import CONFIG
from reshard.formats.format import Files, Format, TargetSigns
from reshard.formats.hf import files as hf
from reshard.formats.nanotron import folder, read, write

_SAVED_BY_A_RUN = re.compile(r"latest\.txt|(optimizer|lr_scheduler)/.*\.pt")


def _detect(files: Files) -> bool:
    replaced = hf.holds_weights(files) and CONFIG in files  # with no config, those weights still wait to replace these
    return folder.holds_weights(files) and folder.MODEL_CONFIG in files and not replaced


NANOTRON = Format(
    read.FORMAT,
    "nanotron",
    _detect,
    read.read,
    write=write.write,
    signs=TargetSigns(
        is_entry_file=lambda path: path == folder.MODEL_CONFIG or path.rpartition("/")[2] == folder.TRACKER,
        of_training=lambda store, foreign, _: list(filter(_SAVED_BY_A_RUN.fullmatch, foreign)),
        is_tracker=lambda path: path == folder.TRACKER,
    ),
)
