"""reshard.eval"""

import os
from collections.abc import Mapping
from typing import Any, Unpack

from reshard.api.forward import open_group, require_forward
from reshard.api.options import DeviceOptions, Location, PlacedOptions, StoreOptions, check, choice, layout_of
from reshard.api.sides import side_of
from reshard.api.sources import open_source, store_at
from reshard.api.workers import executor_name
from reshard.errors import InputError
from reshard.formats.megatron.parallel import checked_stages
from reshard.forward import data as documents
from reshard.forward.check import require_dtype
from reshard.forward.evaluate import Evaluation, Settings, evaluate, require_language_model
from reshard.progress import Progress


class EvalOptions(PlacedOptions, DeviceOptions, total=False):
    executor: str
    progress: bool


def eval(
    ckpt: Location,
    data: Location,
    *,
    dp: int = 1,
    dtype: str = "fp32",
    sequence_length: int | None = None,
    batch_size: int | None = None,
    data_options: StoreOptions = None,
    **options: Unpack[EvalOptions],
) -> Evaluation:
    """The checkpoint's token-weighted loss and perplexity on a file of text or JSON Lines."""
    check(options, EvalOptions)
    require_dtype(dtype)
    require_forward(executor_name(options))
    checkpoint = open_source(ckpt, options)
    require_language_model(checkpoint.model.config, checkpoint.store.url)
    side = side_of(checkpoint)  # as saved: rank files are read at that layout, and cut again for the one asked for
    settings = Settings(layout_of(options) or side.layout, dp, dtype, sequence_length, batch_size)
    if side.format != "hf":
        checked_stages(checkpoint.model.arch, settings.layout)
    parsed = documents.parse(_read(os.fspath(data), data_options), os.fspath(data))
    with (
        Progress(options.get("progress", False)) as progress,
        open_group(executor_name(options), progress.note, choice("device", options.get("device"))) as group,
    ):
        return evaluate(group, side, parsed, settings, progress.note)


def _read(path: str, options: Mapping[str, Any] | None) -> bytes:
    folder, slash, name = path.rpartition("/")
    found = store_at(folder or slash or ".", options, "source").get(name) if name else None
    if found is None:
        raise InputError(f"There is no data file at {path!r}. Give --data a file of text or JSON Lines.")
    return found
