"""The other files of a DeepSpeed step. transformers' Trainer and accelerate keep theirs in the folder above."""

import contextlib

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.run_files import KeptFiles, RestOfRun, RunFile, RunMove, StepFiles, converted, files_above
from reshard.errors import StorageError, some
from reshard.formats.deepspeed.files import ANY, TRACKERS, UNIVERSAL

# Those of Trainer, and those of accelerate. A rank that finds no RNG state of its own starts afresh.
_OF_THE_TRAINER = (
    r"\.\./(trainer_state\.json|training_args\.bin|scheduler\.pt|scaler\.pt|rng_state(_\d+)?\.pth"
    r"|(scheduler|sampler)(_\d+)?\.bin|random_states_\d+\.pkl)"
)
_COPY_OF_WEIGHTS = r"\.\./(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
_SIGNS_OF_A_STEP = ("trainer_state.json", "random_states_0.pkl")


def _beside(source: Checkpoint) -> StepFiles:
    """Under a script of the user's own, the folder above is the whole run's, and none of it is this step's."""
    above = files_above(source) if _lies_in_a_step(source) else {}
    saves = {path.rpartition("/")[0] + "/" for path in above if ANY.fullmatch(path.rpartition("/")[2])}
    return {path: file for path, file in above.items() if not path.startswith(tuple(saves))}


def _lies_in_a_step(source: Checkpoint) -> bool:
    with contextlib.suppress(StorageError):  # the user's keys may open the folder of weights alone
        above = source.store.child("..")
        return any(above.first_bytes(name, 1) is not None for name in _SIGNS_OF_A_STEP)
    return False


def _for_the_same_trainer(move: RunMove, files: StepFiles) -> KeptFiles:
    """They hold the settings that a crossing says it leaves."""
    if move.same_trainer:
        return KeptFiles(files)
    return KeptFiles(warnings=[f"These files are of no use to another trainer, and stay behind: {some(files, 8)}."])


def _left(move: RunMove, files: StepFiles) -> KeptFiles:
    return KeptFiles(warnings=[f"A job resumes from the masters, so their 16-bit copy stays behind: {some(files)}."])


REST = RestOfRun(
    rows=(
        RunFile(rf"{ANY.pattern}|{UNIVERSAL}.*\.pt|\.\./({'|'.join(TRACKERS)}|zero_to_\w+\.py)", converted),
        RunFile(_OF_THE_TRAINER, _for_the_same_trainer, "the trainer's own files"),
        RunFile(_COPY_OF_WEIGHTS, _left),
    ),
    beside=_beside,
    layout_change=lambda source, writing: "",  # the target has no ranks, so nothing is cut otherwise than it was
)
