"""What a Megatron run's other trackers say: the train state's, and that of its non-persistent saves."""

from typing import Any

from reshard.containers import torchzip, unpickle
from reshard.containers.elements import read_elements
from reshard.containers.tracker import RELEASE, iteration_folder, iteration_of, tracked_folder
from reshard.errors import InputError
from reshard.formats.megatron.folder import TRAIN_STATE
from reshard.storage import FileInfo, Reader

NON_PERSISTENT = "non_persistent"
MAX_TRAIN_STATE_BYTES = 1 << 20  # it holds a dozen numbers


def train_state_folder(run: Reader, size: int) -> str:
    """The folder that the run's latest_train_state.pt names. `size` is that file's."""
    archive = torchzip.read_archive(run, TRAIN_STATE, FileInfo(size, ""))
    step = _scalar(run, archive, "step")
    if step is None:
        raise InputError(f"{run.name(TRAIN_STATE)} names no step, so Megatron-LM cannot read it. Remove it.")
    if _scalar(run, archive, "release"):
        return RELEASE
    return iteration_folder(int(step))


def _scalar(run: Reader, archive: torchzip.Archive, key: str) -> Any:
    """The value of a tensor of one element, or None if the state has no such tensor."""
    tensor = unpickle.fields(archive.value).get(key)
    if not isinstance(tensor, unpickle.Tensor) or tensor.shape not in ((), (1,)):
        return None
    return read_elements(run, archive.blob(tensor), 0, 1)[0]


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
    """Refuse a run with two latest saves. Which is its model depends on a flag of the job that loads it."""
    iteration = iteration_of(tracked) or 0  # Megatron counts a release as 0
    if other := non_persistent_save(run, iteration):
        by_flag = f", or --iteration {iteration} if the run is the source" if iteration else ""
        raise InputError(
            f"{run.url} has two latest saves. Its tracker names {tracked}, but with --non-persistent-ckpt-type global "
            f"Megatron loads {other}. For the first give {run.name(tracked)}{by_flag}. "
            f"For the second give {run.name(other)}."
        )
