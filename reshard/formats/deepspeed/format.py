"""The record of DeepSpeed's format."""

import re

from reshard.formats.deepspeed import files, read, write
from reshard.formats.deepspeed.rest_of_run import REST
from reshard.formats.format import Format, TargetSigns

_SAVED_BY_A_RUN = re.compile(rf"([^/]+/){{0,2}}{files.ANY.pattern}")

DEEPSPEED = Format(
    files.FORMAT,
    files.TITLE,
    files.detect,
    read.read,
    parallel=False,
    rest=REST,
    write=write.write,
    signs=TargetSigns(
        is_entry_file=lambda path: path in files.TRACKERS,
        of_training=lambda store, foreign, _: list(filter(_SAVED_BY_A_RUN.fullmatch, foreign)),
        is_tracker=lambda path: path in files.TRACKERS,
    ),
    keep_optimizer=write.check_keeping,
    holds_masters=False,
)
