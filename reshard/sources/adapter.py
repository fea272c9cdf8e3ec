"""Open the adapter in a folder, and settle which of its files go with the merged model."""

import dataclasses

from reshard.checkpoint.checkpoint import ADAPTER, Checkpoint
from reshard.containers import dcp
from reshard.containers.tracker import ITERATION_FOLDER, TRACKER
from reshard.edits.lora import AdapterReader, attached, with_adapter_files
from reshard.errors import InputError
from reshard.formats.format import Files
from reshard.formats.megatron.adapter import MegatronAdapter
from reshard.formats.peft import inline
from reshard.formats.peft import read as peft
from reshard.formats.trainers.ranks import has_verl_ranks
from reshard.sources.downloads import check_download
from reshard.sources.left_behind import LINKED, beyond_the_model, settle
from reshard.sources.locate import enter, subfolders
from reshard.sources.other_weights import OTHER_SAVE
from reshard.storage import Reader

_LISTED = (LINKED, OTHER_SAVE)  # of the rules that leave its files behind. Its run's state is no part of a model


def with_adapter_in(base: Checkpoint, store: Reader) -> Checkpoint:
    """The base with the adapter that lies in this folder, or in a step below it."""
    if ADAPTER in base.overlays:
        raise InputError(f"{base.store.url} holds an adapter of its own. Export it first, and give that as the base.")
    files = store.files()
    if not files:
        raise InputError(f"The adapter {store.url} does not exist or is empty. Check the path.")
    store, files = _entered(store, files)
    warnings = base.warnings + check_download(store, files)
    adapter = _open(store, files)
    if TRACKER in files:  # its reader has gone down to an iteration
        warnings += check_download(adapter.store, adapter.store.files())
    return with_adapter(dataclasses.replace(base, warnings=warnings), adapter)


def with_adapter(base: Checkpoint, adapter: AdapterReader) -> Checkpoint:
    merged = attached(base, adapter)
    settled = settle(beyond_the_model(adapter.side_files), merged.model, rivals=True)
    listed = {name: rule for name, rule in settled.left.items() if rule in _LISTED}
    merged = with_adapter_files(merged, adapter.side_files.sorted_as(settled.carried, listed))
    return dataclasses.replace(merged, warnings=merged.warnings + settled.warnings, gaps=merged.gaps + settled.gaps)


def _entered(store: Reader, files: Files) -> tuple[Reader, Files]:
    """Go down from a run's or a step's folder, as for a source."""
    if TRACKER in files and any(map(ITERATION_FOLDER.fullmatch, subfolders(files))):
        return store, files  # Megatron's run, whose reader also needs what lies beside the iteration
    weights = enter(store, files, None, _holds_weights)
    if weights is None:
        return store, files
    return weights.store, weights.files


def _open(store: Reader, files: Files) -> AdapterReader:
    if peft.CONFIG in files:
        return peft.open_folder(store, files)
    if has_verl_ranks(files):
        return inline.from_ranks(store, files)
    return MegatronAdapter(store, files)


def _holds_weights(files: Files) -> bool:
    return peft.CONFIG in files or dcp.INDEX in files or has_verl_ranks(files)
