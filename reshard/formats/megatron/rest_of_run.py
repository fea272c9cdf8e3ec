"""The files that Megatron-LM, Bridge, ms-swift, slime and verl save with a step, beside the weights and their state."""

import contextlib
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from reshard import gap_names
from reshard.blocks.saved_args import SavedArgs
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.run_files import (
    KeptFiles,
    RestOfRun,
    RunFile,
    RunMove,
    StepFiles,
    at_any_layout,
    at_same_layout,
    converted,
    files_above,
    in_a_copy,
)
from reshard.checkpoint.saved_run import Saver
from reshard.checkpoint.side_files import Carried
from reshard.containers.tracker import iteration_folder, iteration_of
from reshard.errors import InputError, StorageError
from reshard.formats.megatron.folder import RANK_FILE, SIDE_FILES, TOKENIZER_FILES, written_iteration
from reshard.layout import Layout

EXPORT = "a Hugging Face export of the same weights"
_LOADER_STATE = r"train_dataloader_dprank\d+\.pt"
_LOADER_PATH = re.compile(rf"(?P<run>\.\./.+/)?(?(run)iter_\d+/)(?P<rank>mp_rank_[\d_]+/)?(?P<name>{_LOADER_STATE})")
_LOADER_FOLDERS = ("energon", "dataloader")  # Bridge's default, and that of Megatron-LM's multimodal scripts
_SLIME_STATE = "../rollout/global_dataset_state_dict_{}.pt"
_SWIFT_ARGS = "../args.json"
_VERL_STATE = r"(\.\./)+data(_\d+)?\.pt"


def _beside(source: Checkpoint) -> StepFiles:
    *above, name = source.store.url.split("/")
    if name == "dist_ckpt":
        return _of_verl(source, above)
    step = iteration_of(name)
    if step is None:
        return {}
    files: dict[str, Carried] = {}
    for folder in _loader_folders(source.saved_run.args):
        files |= _listed(source, f"../{folder}/{name}")
    rollouts = _listed(source, "../rollout")
    files |= {path: file for path, file in rollouts.items() if path == _SLIME_STATE.format(step)}
    if above[-1] == f"checkpoint-{step}":
        files |= {path: file for path, file in files_above(source).items() if path == _SWIFT_ARGS}
    return files


def _of_verl(source: Checkpoint, above: list[str]) -> StepFiles:
    """The data loader's files in the step's folder. The rest of that folder is the other models'."""
    for levels, folder in enumerate(reversed(above[-3:]), 1):
        if re.fullmatch(r"global_step_\d+", folder):
            return {path: file for path, file in files_above(source, levels).items() if re.fullmatch(_VERL_STATE, path)}
    return {}


def _listed(source: Checkpoint, folder: str) -> dict[str, Carried]:
    with contextlib.suppress(StorageError):  # the user's keys may open the iteration's folder alone
        store = source.store.child("..").child(folder.removeprefix("../"))
        return {f"{folder}/{path}": Carried(store, path, info) for path, info in store.files().items()}
    return {}


def _loader_folders(args: Mapping[str, Any]) -> list[str]:
    """The folders of the run that may hold a data loader's state, each with an iteration's folder in it."""
    given = _loader_folder(args)
    if given in (None, ".", *_LOADER_FOLDERS) or _is_outside(given):
        return list(_LOADER_FOLDERS)
    return [*_LOADER_FOLDERS, given]


def _loader_folder(args: Mapping[str, Any]) -> str | None:
    """The run's --dataloader-save, as a path from its --save."""
    folder = args.get("dataloader_save")
    run = args.get("save")
    if not (folder and run and isinstance(folder, str) and isinstance(run, str)) or "\0" in folder:
        return None
    return posixpath.relpath(posixpath.join("/", folder), posixpath.join("/", run))


def _is_outside(path: str) -> bool:
    return path.split("/")[0] == ".."


def loader_elsewhere(source: Checkpoint, layout: Layout) -> list[str]:
    """A warning, if the data loader's state is outside the run, and a job at this layout would not find it there."""
    folder = _loader_folder(source.saved_run.args)
    if folder is None or not _is_outside(folder) or source.layout is None:
        return []
    before = _first_rank(source.layout)
    after = _first_rank(layout)
    if before == after:
        return []
    return [
        f"The run kept its data loader's state outside its own folder, under --dataloader-save. Copy {before} to "
        f"{after} in that step's folder there, or the job will start its data afresh."
    ]


def _first_rank(layout: Layout) -> str:
    """The folder in which Megatron-LM keeps the loader's state of every DP rank."""
    return "mp_rank_00_000/" if layout.pp > 1 else "mp_rank_00/"


def _data_loader(move: RunMove, files: StepFiles) -> KeptFiles:
    """Energon's state belongs to a DP rank, whatever the other sizes are."""
    at_any_layout(move, files)
    source = move.source
    matches = [match for match in map(_LOADER_PATH.fullmatch, files) if match]
    # Older releases give each EP rank a folder of its own.
    usual = {None, _first_rank(source.layout)} if source.layout else {None}
    stays = any(match["rank"] not in usual for match in matches)
    if stays:
        at_same_layout(move, files)
    moved = {}
    for match in matches:
        run = ""
        if match["run"]:
            run = f"{match['run']}{iteration_folder(written_iteration(source.iteration))}/"
        rank = match["rank"] or ""
        if rank and not stays:
            rank = _first_rank(move.writing.layout)
        moved[run + rank + match["name"]] = files[match.string]
    return KeptFiles(moved, _same_dp(move, len({match["name"] for match in matches})))


def _same_dp(move: RunMove, ranks: int) -> list[str]:
    """The warning that the job needs as many DP ranks as have saved, or a refusal if it cannot have them."""
    saved = SavedArgs(move.source.saved_run.args)
    if ranks == 1 and saved.count("data_parallel_size") > 1:  # such a loader has one state for all
        return []
    layout = move.writing.layout
    stage = layout.tp * ranks * (saved.count("context_parallel_size") or 1)
    if move.layout_change and stage % layout.stage_ranks:
        raise InputError(f"It belongs to DP {ranks}, and {layout} cannot run at that.")
    return [f"The data loader's state is carried, and belongs to DP {ranks}: resume at that DP."]


def _slime_state(move: RunMove, files: StepFiles) -> KeptFiles:
    """One process draws the prompts, and finds its state by the iteration."""
    [file] = at_any_layout(move, files).files.values()
    return KeptFiles({_SLIME_STATE.format(written_iteration(move.source.iteration)): file})


def _verl_state(move: RunMove, files: StepFiles) -> KeptFiles:
    """data.pt is the driver's, and so the same under every backend. One with a number is a DP rank's."""
    first, *others = files
    if move.to != "verl":
        raise InputError("Only verl reads it, and verl resumes from folders of its own.")
    if others or posixpath.basename(first) != "data.pt":
        raise InputError("It belongs to the DP ranks of verl's Megatron backend.")
    return KeptFiles({"../data.pt": files[first]})


def _train_state(move: RunMove, files: StepFiles) -> KeptFiles:
    """Its counters are among the target's arguments too, which every loader falls back on."""
    if not move.same_trainer or written_iteration(move.source.iteration) != move.source.iteration:
        return KeptFiles()
    if move.source.saved_run.saver is not Saver.BRIDGE:  # Bridge fails on one that Megatron-LM has saved
        return KeptFiles()
    return KeptFiles(files)


REST = RestOfRun(
    rows=(
        RunFile(r"\.metadata|metadata\.json|integrity\.json|common\.pt|run_config\.yaml|[^/]*\.distcp", converted),
        RunFile(rf"{RANK_FILE.pattern}|mp_rank_[\d_]+/distrib_optim\.pt", converted),
        RunFile(f"({SIDE_FILES}|{TOKENIZER_FILES}).*", converted),
        RunFile(r"hf/.*", lambda move, files: KeptFiles(left=EXPORT)),
        RunFile(r"train_state\.pt", _train_state, "the trainer's counters"),
        RunFile(_LOADER_PATH.pattern, _data_loader, "the data loader's state", gap_names.DATA_LOADER),
        RunFile(r"\.\./rollout/[^/]*", _slime_state, "slime's place in its prompts", gap_names.DATA_LOADER),
        RunFile(_VERL_STATE, _verl_state, "the data loader's state", gap_names.DATA_LOADER),
        RunFile(re.escape(_SWIFT_ARGS), at_any_layout, "ms-swift's arguments"),
        RunFile(r"modelopt_state/.*|modelopt_run_config\.yaml", in_a_copy, "ModelOpt's state"),
    ),
    beside=_beside,
    also_in=("megatron",),
)
