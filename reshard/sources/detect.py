"""Open the checkpoint in a folder by its format, or say what the folder holds instead."""

import dataclasses
import re

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.side_files import CONFIG
from reshard.containers.shard_index import INDEX, SINGLE
from reshard.containers.tracker import RELEASE, TRACKER
from reshard.errors import InputError, UnfinishedError, some
from reshard.formats.format import Files, Format
from reshard.formats.hf import files as hf_files
from reshard.formats.megatron.adapter import ONLY_AN_ADAPTER
from reshard.formats.nanotron import folder as nanotron
from reshard.formats.peft import inline
from reshard.formats.registry import formats_of
from reshard.formats.trainers.folder import step_number
from reshard.gc import gc_paused
from reshard.sources.adapter import with_adapter
from reshard.sources.downloads import check_download
from reshard.sources.locate import beside, locate, no_such_step, subfolders
from reshard.sources.read_ahead import read_ahead
from reshard.sources.runs import OneStep
from reshard.sources.trackers import ITERATION_FLAG, NamedStep
from reshard.sources.unfinished_step import refuse_unfinished_step
from reshard.sources.unpublished import has_journal, unfinished
from reshard.storage import Reader

_AS_SAVED = ReadOptions()
# In a folder that has no format: the pattern of a telling file, and what that is.
_NOT_READ = (
    (
        rf"^{nanotron.WEIGHTS}model/",
        f"nanotron's weights, but {nanotron.MODEL_CONFIG} is missing. Copy the whole checkpoint",
    ),
    (r"\.gguf$", "a GGUF model. Convert the Hugging Face model that it was made from"),
    (r"\.(incomplete|aria2)$", "an unfinished download. Finish it"),
    (r"^adapter_config\.json$", ONLY_AN_ADAPTER),
    (r"^consolidated.*\.(pth|safetensors)$", "weights in their maker's own format. Download the Hugging Face release"),
    (
        rf"^(iter_\d+|{RELEASE})/|^{re.escape(TRACKER)}$",
        "part of a training run, but no step has its weights. Check the path, and copy the whole run",
    ),
)


class ConfigOnlyError(UnfinishedError):
    """The folder has a config but no weights, which is enough for a plan."""


@gc_paused()
def open_checkpoint(store: Reader, reading: ReadOptions = _AS_SAVED) -> Checkpoint:
    """Index a checkpoint from its headers, and refuse it unless it is whole."""
    weights = locate(store, reading.iteration, lambda files: _format_of(files) is not None)
    if weights is None:
        raise _no_such_iteration(store, reading.iteration)
    refuse_unfinished_step(weights.store, weights.files)
    read_ahead(weights.store, weights.files)
    warnings = _download_warnings(weights.store, weights.files)
    format = _format_of(weights.files)
    if format is None:
        refusal = ConfigOnlyError if CONFIG in weights.files else UnfinishedError
        raise refusal(_what_instead(weights.store, weights.files))
    side_files_beside = store.run.beside if isinstance(store, OneStep) else beside
    reading = dataclasses.replace(reading, beside=lambda: side_files_beside(weights))
    checkpoint = format.read(weights.store, weights.files, reading)
    if checkpoint.inline_adapter:
        adapter = inline.adapter(weights.store, weights.files, checkpoint.inline_adapter)
        checkpoint = with_adapter(dataclasses.replace(checkpoint, inline_adapter=None), adapter, reading.keep_mtp)
    checkpoint.warnings += warnings
    return checkpoint


def _format_of(files: Files) -> Format | None:
    return next(formats_of(files), None)


def _download_warnings(store: Reader, files: Files) -> list[str]:
    """An unfinished download is refused, but if it has its config and no weights yet, a plan can still be made."""
    try:
        return check_download(store, files)
    except InputError as error:
        if CONFIG in files and not hf_files.holds_weights(files):
            raise ConfigOnlyError(str(error)) from None
        raise


def _no_such_iteration(run: Reader, iteration: int | None) -> UnfinishedError:
    if isinstance(run, OneStep):  # its folder is there, so the weights are what is missing
        step = run.child(run.folders[0])
        return UnfinishedError(_what_instead(step, step.files()))
    files = run.files()
    if not files:
        return UnfinishedError(_what_instead(run, files))
    steps = [name for name in subfolders(files) if name == RELEASE or step_number(name) not in (None, iteration)]
    return no_such_step(run, NamedStep(ITERATION_FLAG, iteration), steps)


def _what_instead(store: Reader, files: Files) -> str:
    """Say what a folder of no format holds, and what to do about it."""
    if not files:
        return f"{store.url} does not exist or is empty. Check the path."
    if has_journal(files):
        return str(unfinished(store))
    for pattern, meaning in _NOT_READ:
        for path in files:
            if re.search(pattern, path):
                return f"{store.url} holds {path!r}: {meaning}."
    if CONFIG not in files:
        return (
            f"{store.url} holds no checkpoint that reshard knows. "
            f"Give a run's folder, a step's, or one that has {CONFIG} and the weights."
        )
    message = f"{store.url} has a config but no {SINGLE} or {INDEX}. Finish the download."
    unindexed = sorted(path for path in files if path.endswith(".safetensors") and "/" not in path)
    if unindexed:
        message += f" If the weights are {some(unindexed)}, {hf_files.REINDEX}"
    return message
