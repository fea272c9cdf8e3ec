"""The record of the Hugging Face format."""

import re

from reshard.checkpoint.side_files import CONFIG
from reshard.containers.shard_index import ENTRY_FILES
from reshard.engines import ENGINES
from reshard.formats.format import Format, Quantiser, TargetSigns
from reshard.formats.hf import files, quantise, read, respelling, write

_SAVED_BY_TRAINER = re.compile(r"(checkpoint-\d+/)?training_args\.bin")

HF = Format(
    read.FORMAT,
    "Hugging Face",
    files.holds_weights,
    read.read,
    aliases=("huggingface",),
    parallel=False,
    write=write.write,
    signs=TargetSigns(
        is_entry_file=lambda path: path in (CONFIG, *ENTRY_FILES),
        of_training=lambda store, foreign, _: list(filter(_SAVED_BY_TRAINER.fullmatch, foreign)),
    ),
    loaders=tuple(ENGINES),
    quantiser=Quantiser(quantise.quantise, respelling.is_served),
)
