"""Find the checkpoint in a folder and its format, or say what the folder holds instead."""

import dataclasses
import re
from collections.abc import Mapping

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.side_files import CONFIG, MANIFEST
from reshard.containers import dcp
from reshard.containers.tracker import TRACKER, iteration_folder
from reshard.edits.lora import attached
from reshard.errors import InputError, UnfinishedError, some
from reshard.formats.hf import files as hf_files
from reshard.formats.megatron.adapter import ONLY_AN_ADAPTER
from reshard.formats.megatron.format import iterations
from reshard.formats.megatron.torch_dist import read as dist_read
from reshard.formats.megatron.trackers import refuse_non_persistent
from reshard.formats.nanotron import folder as nanotron_folder
from reshard.formats.peft import inline
from reshard.formats.registry import FORMATS
from reshard.gc import gc_paused
from reshard.sources import unpublished
from reshard.sources.downloads import check_download
from reshard.sources.folders import Found, beside, enter
from reshard.sources.runs import OneStep
from reshard.sources.unpublished import JOURNAL
from reshard.storage import FileInfo, Reader

_AS_SAVED = ReadOptions()
_NOT_READ = (
    (r"\.gguf$", "a GGUF model. Convert the Hugging Face model that it was made from"),
    (r"\.(incomplete|aria2)$", "an unfinished download. Finish it"),
    (r"^adapter_config\.json$", ONLY_AN_ADAPTER),
    (r"^consolidated.*\.(pth|safetensors)$", "weights in their maker's own format. Download the Hugging Face release"),
)


class ConfigOnlyError(UnfinishedError):
    """The folder has a config but no weights, which is enough for a plan."""


@gc_paused()
def open_checkpoint(store: Reader, reading: ReadOptions = _AS_SAVED) -> Checkpoint:
    """Index a checkpoint from its headers, and refuse it unless it is whole."""
    find_beside = store.run.beside if isinstance(store, OneStep) else beside
    found = _weights_folder(store, reading.iteration)
    found = (_below(*found[:2], None) if not _is_weights(found.files) else None) or found
    store, files, _ = found
    try:
        warnings = check_download(store, files)
    except InputError as error:
        if CONFIG in files and not hf_files.holds_weights(files):
            raise ConfigOnlyError(str(error)) from None
        raise
    format = next((format for format in FORMATS.values() if format.detect(files)), None)
    if format is None:
        raise (ConfigOnlyError if CONFIG in files else UnfinishedError)(_what_instead(store, files))
    checkpoint = format.read(store, files, dataclasses.replace(reading, beside=lambda: find_beside(found)))
    if checkpoint.inline_adapter:
        adapter = inline.adapter(store, files, checkpoint.inline_adapter)
        checkpoint = attached(dataclasses.replace(checkpoint, inline_adapter=None), adapter)
    checkpoint.warnings += warnings
    return checkpoint


def _is_weights(files: dict[str, FileInfo]) -> bool:
    return any(format.detect(files) for format in FORMATS.values())


def _below(store: Reader, files: dict[str, FileInfo], iteration: int | None) -> Found | None:
    """A Hugging Face model below a config is another model, or another copy: the folder's own weights are missing."""
    if any(path.startswith(JOURNAL) for path in files):
        return None
    other = CONFIG in files and iteration is None
    found = enter(
        store, files, iteration, lambda held: _is_weights(held) and not (other and hf_files.holds_weights(held))
    )
    if found:
        refuse_unpublished(found.store, found.files)
    return found


def _weights_folder(store: Reader, iteration: int | None) -> Found:
    steps = (
        (folder, format.tracker) for format in FORMATS.values() if (folder := format.step_folder(store, iteration))
    )
    folder, named_by = next(steps, ("", None))
    if iteration is not None:
        folder = folder or iteration_folder(iteration)
        named_by = "--iteration"
    elif not folder:
        files = store.files()
        refuse_unpublished(store, files)
        only = iterations(files)
        # Megatron's vision converter writes one iteration and no tracker.
        if len(only) == 1 and all(path.startswith(only[0]) for path in files if not path.endswith(".DS_Store")):
            return Found(store.child(only[0]), store.child(only[0]).files())
        return Found(store, files)
    files = store.child(folder).files()
    if named_by == TRACKER:
        refuse_non_persistent(store, folder)
    else:
        refuse_unpublished(store.child(folder), files)
    if files.keys() - {dist_read.COMMON}:
        return Found(store.child(folder), files)
    if isinstance(store, OneStep):
        return _step_weights(store, iteration)
    above = store.files()
    refuse_unpublished(store, above)
    if hf_files.holds_weights(above) and iteration is None:  # ms-swift can save this way
        return Found(store, above)
    if held := nanotron_folder.steps(above):
        raise InputError(f"{store.url} has no step {iteration}. It has {some(held)}: choose one with --iteration.")
    if not iterations(above) and (found := _below(store, above, iteration)) and found.entered:
        return found
    if others := [name for name in iterations(above) if name != folder]:
        remedy = f"The run has {some(others)}: give one of those folders."
    elif iteration is not None and above:
        remedy = "There are no other iterations, so leave --iteration out, or give the run's folder."
    else:
        remedy = "There are no other iterations. Check the path, and copy the whole run."
    raise UnfinishedError(
        f"{named_by} names {folder}, but {store.name(folder)} is missing or holds no weights. {remedy}"
    )


def _step_weights(run: OneStep, iteration: int | None) -> Found:
    if found := _below(run, run.files(), iteration):
        return found
    step = run.child(run.folders[0])
    raise UnfinishedError(_what_instead(step, step.files()))


def refuse_unpublished(store: Reader, files: Mapping[str, FileInfo]) -> None:
    """Refuse a conversion's target until it has the file that is written last. A lone model.safetensors is not that."""
    if files.keys() & {CONFIG, TRACKER, dcp.INDEX, nanotron_folder.MODEL_CONFIG}:
        return
    claimed = any(path.startswith(JOURNAL + unpublished.CLAIM) for path in files)
    if claimed or MANIFEST in files:
        unpublished.refuse_target(store, claimed)
    else:
        unpublished.refuse_iteration(store)


def _what_instead(store: Reader, files: dict[str, FileInfo]) -> str:
    if not files:
        return f"{store.url} does not exist or is empty. Check the path."
    if any(path.startswith(JOURNAL) for path in files):
        return str(unpublished.unfinished(store))
    for format in FORMATS.values():
        if fault := format.diagnose(store, files):
            return fault
    for pattern, text in _NOT_READ:
        if found := next((path for path in files if re.search(pattern, path)), None):
            return f"{store.url} holds {found!r}: {text}."
    if CONFIG in files:
        loose = sorted(path for path in files if path.endswith(".safetensors") and "/" not in path)
        other = f" If the weights are {some(loose)}, {hf_files.REINDEX}" if loose else ""
        return f"{store.url} has a config but no {hf_files.SINGLE} or {hf_files.INDEX}. Finish the download.{other}"
    return (
        f"{store.url} holds no checkpoint that reshard knows. "
        f"Give a run's folder, a step's, or one that has {CONFIG} and the weights."
    )
