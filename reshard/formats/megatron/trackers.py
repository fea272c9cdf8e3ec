"""What a Megatron run's other trackers say: the train state's, and that of its non-persistent saves."""

from reshard.containers import torchzip, unpickle
from reshard.containers.elements import read_elements
from reshard.containers.tracker import RELEASE, iteration_folder, iteration_of, tracked_folder
from reshard.errors import InputError
from reshard.formats.megatron.folder import TRAIN_STATE
from reshard.storage import FileInfo, Reader

NON_PERSISTENT = "non_persistent"


def train_state_folder(run: Reader, size: int) -> str:
    archive = torchzip.read_archive(run, TRAIN_STATE, FileInfo(size, ""))
    state = {
        key: read_elements(run, archive.blob(value), 0, 1)[0]
        for key, value in unpickle.fields(archive.value).items()
        if key in ("step", "release") and isinstance(value, unpickle.Tensor) and value.shape in ((), (1,))
    }
    if "step" not in state:
        raise InputError(f"{run.name(TRAIN_STATE)} names no step, so Megatron-LM cannot read it. Remove it.")
    return RELEASE if state.get("release") else iteration_folder(int(state["step"]))


def non_persistent_save(run: Reader, iteration: int) -> str | None:
    """The folder that --non-persistent-ckpt-type global loads in the place of this iteration: one at least as new."""
    name = tracked_folder(run.child(NON_PERSISTENT))
    if name is None:
        return None
    saved = iteration_of(name)
    if saved is None or saved < iteration:
        return None
    folder = f"{NON_PERSISTENT}/{name}"
    return folder if run.child(folder).files() else None


def refuse_non_persistent(run: Reader, tracked: str) -> None:
    """Which of two saves is the run's model depends on a flag of the job that loads it, so the user must choose."""
    iteration = iteration_of(tracked) or 0  # Megatron counts a release as 0
    if other := non_persistent_save(run, iteration):
        by_flag = f", or --iteration {iteration} if the run is the source" if iteration else ""
        raise InputError(
            f"{run.url} has two latest saves. Its tracker names {tracked}, but with --non-persistent-ckpt-type global "
            f"Megatron loads {other}. For the first give {run.name(tracked)}{by_flag}. "
            f"For the second give {run.name(other)}."
        )
