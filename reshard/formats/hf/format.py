"""The record of the Hugging Face format."""

import re

from reshard.checkpoint.side_files import CONFIG
from reshard.engines import ENGINES
from reshard.formats.format import Format
from reshard.formats.hf import files, quantise, read, respelling, write

_SAVED_BY_TRAINER = re.compile(r"(checkpoint-\d+/)?training_args\.bin")

HF = Format(
    read.FORMAT,
    "Hugging Face",
    files.holds_weights,
    read.read,
    lambda path: path in (CONFIG, *files.ENTRY_FILES),
    aliases=("huggingface",),
    trained=lambda store, foreign, _: list(filter(_SAVED_BY_TRAINER.fullmatch, foreign)),
    parallel=False,
    write=write.write,
    loaders=tuple(ENGINES),
    quantise=quantise.quantise,
    is_served=respelling.is_served,
)
