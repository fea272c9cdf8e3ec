"""reshard.eval"""

import os
from typing import Unpack

from reshard.api._forward import open_group, require_forward
from reshard.api._sides import side_of
from reshard.api.options import parse
from reshard.checkpoint.checkpoint import SOURCE
from reshard.errors import InputError
from reshard.formats.megatron import builds
from reshard.formats.megatron.parallel import checked_stages
from reshard.formats.registry import FORMATS
from reshard.forward.driver import data as documents
from reshard.forward.driver.evaluate import Evaluation, Settings, evaluate, require_language_model
from reshard.options.keywords import EvalKeywords
from reshard.progress import Progress
from reshard.sources.locations import Location, StoreOptions, store_at


def eval(ckpt: Location, data: Location, **options: Unpack[EvalKeywords]) -> Evaluation:
    """The checkpoint's token-weighted loss and perplexity on a file of text or JSON Lines."""
    asked = parse("eval", ckpt, options)
    require_forward(asked)
    checkpoint = asked.source.open()
    require_language_model(checkpoint.model.config, checkpoint.store.url)
    side = side_of(checkpoint)  # as saved: rank files are read at that layout, and cut again for the one asked for
    settings = Settings(
        asked.layout or side.layout, asked.dp, asked.eval_dtype, asked.sequence_length, asked.batch_size
    )
    if FORMATS[checkpoint.format].parallel:
        checked_stages(builds.saved_params(checkpoint), settings.layout)
    parsed = documents.parse(_read(os.fspath(data), asked.data_options), os.fspath(data))
    with (
        Progress(asked.progress, asked.on_progress) as progress,
        open_group(asked.executor, progress.note, asked.device) as group,
    ):
        return evaluate(group, side, parsed, settings, progress.note)


def _read(path: str, options: StoreOptions) -> bytes:
    folder, slash, name = path.rpartition("/")
    data = store_at(folder or slash or ".", options, SOURCE).get(name) if name else None
    if data is None:
        raise InputError(f"There is no data file at {path!r}. Give --data a file of text or JSON Lines.")
    return data
