"""The record of nanotron's format."""

import re

from reshard.checkpoint.side_files import CONFIG
from reshard.formats.format import Files, Format
from reshard.formats.hf import files as hf
from reshard.formats.nanotron import folder, read, write
from reshard.storage import Reader

_SAVED_BY_A_RUN = re.compile(r"latest\.txt|(optimizer|lr_scheduler)/.*\.pt")


def _detect(files: Files) -> bool:
    replaced = hf.holds_weights(files) and CONFIG in files  # with no config, those weights still wait to replace these
    return folder.holds_weights(files) and folder.MODEL_CONFIG in files and not replaced


def _diagnose(store: Reader, files: Files) -> str | None:
    if folder.holds_weights(files):
        return f"{store.name(folder.MODEL_CONFIG)} is missing. Copy the whole checkpoint."
    return None


NANOTRON = Format(
    read.FORMAT,
    "nanotron",
    _detect,
    read.read,
    lambda path: path == folder.MODEL_CONFIG or path.rpartition("/")[2] == folder.TRACKER,
    diagnose=_diagnose,
    tracker=folder.TRACKER,
    step_folder=folder.step_folder,
    trained=lambda store, foreign, ours: list(filter(_SAVED_BY_A_RUN.fullmatch, foreign)),
    write=write.write,
)
