"""Open the adapter in a folder, and settle which of its files go with the merged model."""

import dataclasses

from reshard.checkpoint.adapter import refuse_checkpoint
from reshard.checkpoint.checkpoint import ADAPTER, Checkpoint
from reshard.containers import dcp
from reshard.containers.dtensor import read_ranks
from reshard.containers.sharded import Arrays
from reshard.containers.tracker import ITERATION_FOLDER, TRACKER
from reshard.edits.lora import AdapterReader, attached, with_adapter_files
from reshard.errors import InputError
from reshard.formats.deepspeed import files as deepspeed
from reshard.formats.deepspeed.read import trained_arrays
from reshard.formats.format import Files
from reshard.formats.megatron.adapter import MegatronAdapter
from reshard.formats.megatron.torch_dist.read import MARKER
from reshard.formats.peft import inline
from reshard.formats.peft import read as peft
from reshard.formats.trainers import dcp as plain_dcp
from reshard.formats.trainers.save import unwrapped
from reshard.formats.verl import folder as verl
from reshard.sources.downloads import check_download
from reshard.sources.left_behind import LINKED, beyond_the_model, settle
from reshard.sources.locate import enter, subfolders
from reshard.sources.other_weights import OTHER_SAVE
from reshard.storage import Reader

_LISTED = (LINKED, OTHER_SAVE)  # of the rules that leave its files behind. Its run's state is no part of a model


def with_adapter_in(base: Checkpoint, store: Reader, keep_mtp: bool) -> Checkpoint:
    """The base with the adapter that lies in this folder, or in a step below it."""
    if ADAPTER in base.overlays:
        raise InputError(f"{base.store.url} holds an adapter of its own. Export it first, and give that as the base.")
    files = store.files()
    if not files:
        raise InputError(f"The adapter {store.url} does not exist or is empty. Check the path.")
    store, files = _entered(store, files)
    warnings = base.warnings + check_download(store, files)
    adapter = _open(store, files)
    if adapter.store is not store:  # the weights lie further down
        warnings += check_download(adapter.store, adapter.store.files())
    return with_adapter(dataclasses.replace(base, warnings=warnings), adapter, keep_mtp)


def with_adapter(base: Checkpoint, adapter: AdapterReader, keep_mtp: bool) -> Checkpoint:
    merged = attached(base, adapter, keep_mtp)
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
    if peft.CONFIG not in files:
        return _open_shards(store, files)
    try:
        return peft.open_folder(store, files)
    except peft.NoFactorsError:  # they were not gathered, so the trainer's shards alone have them
        shards = enter(store, files, None, _holds_shards)
        if shards is None:
            raise
    return _open_shards(shards.store, shards.files)


def _open_shards(store: Reader, files: Files) -> AdapterReader:
    arrays = _state_dict(store, files)
    if arrays is None:
        return MegatronAdapter(store, files)
    arrays = unwrapped(arrays)
    if not any(key.startswith(peft.ROOT) for key in arrays):
        raise refuse_checkpoint(store.url)
    return inline.adapter(store, files, arrays)


def _state_dict(store: Reader, files: Files) -> Arrays | None:
    """The arrays that a trainer has saved of PEFT's model. None if the folder is of no such trainer."""
    if verl.detect(files):
        return read_ranks(store, files, verl.model_paths(store, files)).arrays
    if deepspeed.detect(files):
        return trained_arrays(store, files)
    if dcp.INDEX in files and MARKER not in files:
        index = dcp.read_index(store, files)
        if any(peft.ROOT in key for key in index.tensors):
            return plain_dcp.model_arrays(index, store.url)
    return None


def _holds_shards(files: Files) -> bool:
    return dcp.INDEX in files or verl.detect(files) or deepspeed.detect(files)


def _holds_weights(files: Files) -> bool:
    return peft.CONFIG in files or _holds_shards(files)
