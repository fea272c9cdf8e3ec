"""The other files of a verl step, and when each stays valid."""

from typing import Any

from reshard import gap_names
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.run_files import (
    KeptFiles,
    RestOfRun,
    RunFile,
    RunMove,
    StepFiles,
    at_any_layout,
    converted,
    files_above,
)
from reshard.checkpoint.side_files import Carried
from reshard.checkpoint.target import WriteOptions
from reshard.containers import torchzip
from reshard.errors import InputError, some
from reshard.formats.trainers.torch_state import plain
from reshard.formats.verl import folder
from reshard.formats.verl.write import mesh_for

_RANK = r"_world_size_\d+_rank_\d+\.pt"
_SAMPLES = "samples_yielded"
_OF_THE_DATA_SET = ("dataset_state", "fetcher_state", "_index_sampler_state")  # which no other rank could go on with


def _beside(source: Checkpoint) -> StepFiles:
    """A step's own files go with its actor."""
    if source.as_saved.role == folder.CRITIC or not folder.is_in_a_step(source.store.url):
        return {}
    return files_above(source)


def _layout_change(source: Checkpoint, writing: WriteOptions) -> str:
    before = source.as_saved.mesh.world_size
    after = mesh_for(source.as_saved, writing).world_size
    return "" if before == after else f"The world size changes from {before} to {after}."


def _extra_state(move: RunMove, files: StepFiles) -> KeptFiles:
    """The writer has given the target these files, or else their scheduler."""
    if not move.layout_change:
        return KeptFiles()
    assert move.source.training
    if unknown := move.source.training.own.unknown_extras:
        raise InputError(f"They hold {some(unknown)}, which verl does not save. {move.layout_change}")
    return KeptFiles(warnings=["RNG state belongs to a rank, so it is dropped, and random draws differ from here on."])


def _critic(move: RunMove, files: StepFiles) -> KeptFiles:
    step = folder.step_folder(move.source.iteration)
    if move.same_trainer:
        raise InputError(
            f"It is a model of its own. Convert it next, with the target's {step}/{folder.CRITIC} as its target."
        )
    raise InputError("It is a model of its own. Convert its folder too.")


def _copy_of_weights(move: RunMove, files: StepFiles) -> KeptFiles:
    return KeptFiles(left="a Hugging Face copy of the weights, which verl does not resume from")


def _loaders_of_ranks(move: RunMove, files: StepFiles) -> KeptFiles:
    """The SFT trainer deals one shuffled order out to its ranks in turn, and each counts the samples that it took.

    Ranks that share a sequence share a loader. With the same batches, other ranks go on where these stopped.
    """
    kept = at_any_layout(move, files)
    if not move.layout_change:
        return kept
    saved = move.source.as_saved
    loaders = len(files)
    if files.keys() != set(_loader_paths(loaders)) or saved.mesh.world_size % loaders:
        raise InputError("Some of them are missing.")
    sharing = saved.mesh.world_size // loaders
    new_loaders, left = divmod(mesh_for(saved, move.writing).world_size, sharing)
    if left:
        raise InputError(f"Each is shared by {sharing} ranks, which does not divide the new world size.")
    states = [_loader_state(file) for file in files.values()]
    counts = {_counts(state) for state in states}
    if len(counts) > 1:
        raise InputError("They are at different places in the data.")
    batches, samples_of_each = counts.pop()
    samples = samples_of_each * loaders
    if samples % (max(batches, 1) * new_loaders):
        raise InputError(f"{new_loaders} ranks cannot share {samples} samples in {batches} equal batches.")
    _main_process(states[0])["_sampler_iter_state"][_SAMPLES] = samples // new_loaders
    return KeptFiles(dict.fromkeys(_loader_paths(new_loaders), torchzip.small_archive(states[0])))


def _loader_paths(count: int) -> list[str]:
    return [f"data_{rank}.pt" for rank in range(count)]


def _loader_state(file: Carried) -> Any:
    archive = torchzip.read_archive(file.store, file.path, file.info)
    return plain(archive.value, archive.name)


def _main_process(state: Any) -> Any:
    """A loader with worker processes keeps its own part in a snapshot, beside theirs."""
    return state["_snapshot"]["_main_snapshot"] if "_snapshot" in state else state


def _counts(state: Any) -> tuple[int, int]:
    """The batches and the samples that a loader has given out, if they are all that its place depends on."""
    try:
        main = _main_process(state)
        workers = state.get("_snapshot", {}).get("_worker_snapshots", {}).values()
        sampler = main["_sampler_iter_state"]
        counts = (main["_sampler_iter_yielded"], sampler[_SAMPLES])
        only_counts = len(sampler) == 1 and all(type(count) is int for count in counts)
        if only_counts and not any(map(_has_state_of_the_data_set, (main, *workers))):
            return counts
    except (LookupError, TypeError, AttributeError):
        pass
    raise InputError("Their data set or their sampler has a state of its own, which belongs to a rank.")


def _has_state_of_the_data_set(process: Any) -> bool:
    return any(process.get(name) is not None for name in _OF_THE_DATA_SET)


REST = RestOfRun(
    rows=(
        RunFile(rf"({folder.MODEL}|{folder.OPTIMIZER}){_RANK}|fsdp_config\.json", converted),
        RunFile(folder.EXTRA + _RANK, _extra_state, "a part of each rank's extra state"),
        RunFile(r"\.\./data\.pt", at_any_layout, "the data loader's state", gap_names.DATA_LOADER),
        RunFile(r"data_[0-9]+\.pt", _loaders_of_ranks, "the data loaders' state", gap_names.DATA_LOADER),
        RunFile(rf"\.\./{folder.CRITIC}/.*", _critic, "the critic", gap_names.CRITIC),
        RunFile(rf"{folder.COMPANION}(pytorch_)?model[^/]*\.(safetensors|bin)(\.index\.json)?", _copy_of_weights),
    ),
    beside=_beside,
    layout_change=_layout_change,
)
