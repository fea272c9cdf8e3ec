"""Open a DeepSpeed step, in either form. Its weights are the fp32 masters."""

import contextlib
import functools
from collections.abc import Iterator

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.details import FormatDetails
from reshard.checkpoint.inventory import OPTIMIZER_DROPPED
from reshard.checkpoint.optimizer import ADAM
from reshard.checkpoint.side_files import Carried
from reshard.containers.sharded import Array
from reshard.errors import InputError
from reshard.formats.deepspeed import universal, zero
from reshard.formats.deepspeed.files import FORMAT, SETTINGS, TITLE, require_zero_alone, universal_path
from reshard.formats.deepspeed.model_file import ZeroSave
from reshard.formats.deepspeed.training import own_settings, read_training
from reshard.formats.format import Files
from reshard.formats.trainers.save import TrainerSave
from reshard.formats.trainers.state import Places, SavedState, saved_optimizer
from reshard.storage import Reader


def read(store: Reader, files: Files, reading: ReadOptions) -> Checkpoint:
    with _of_one_save(store):
        save = _read_save(store, files)
        of_state = _files_of_state(files, save)
    trainer_save = TrainerSave(FORMAT, store, files, reading, {OPTIMIZER_DROPPED: of_state})
    checkpoint = trainer_save.open(save.arrays)
    if not save.stage:
        checkpoint.warnings.append(f"{store.url} has no optimizer files, so these are not the fp32 master weights.")
        return checkpoint
    checkpoint.dtype = "fp32"  # frozen weights have no masters
    checkpoint.details = FormatDetails(zero_stage=save.stage)
    steps = save.model.state.get("global_steps")
    if not checkpoint.iteration and type(steps) is int and 0 < steps < 10**18:  # its tag is a name of the user's
        checkpoint.iteration = steps
    trainer_save.allow_own_format(checkpoint)
    kind = "universal" if _is_universal(files) else f"ZeRO {save.stage}"
    nbytes = sum(files[path].size for path in of_state)
    read_state = functools.partial(_state, store, files, save)
    checkpoint.optimizer = saved_optimizer(trainer_save.open, save.arrays, TITLE, kind, nbytes, read_state)
    return checkpoint


def trained_arrays(store: Reader, files: Files) -> dict[str, Array]:
    """The arrays of the parameters that were not frozen, or all of them if the save does not say."""
    with _of_one_save(store):
        save = _read_save(store, files)
        trained = save.model.trained
        arrays = {key: array for key, array in save.arrays.items() if key in trained}
        return save.model.with_aliases(arrays) if arrays else save.arrays


def _is_universal(files: Files) -> bool:
    """ds_to_universal.py may write into the step's own folder. The ranks' files are then the original."""
    return SETTINGS in files and not _optimizer_files_of_ranks(files)


def _optimizer_files_of_ranks(files: Files) -> list[str]:
    return [path for path in files if path.endswith("optim_states.pt")]


def _read_save(store: Reader, files: Files) -> ZeroSave:
    require_zero_alone(store, files)
    return universal.read(store, files) if _is_universal(files) else zero.read(store, files)


def _files_of_state(files: Files, save: ZeroSave) -> list[str]:
    if not _is_universal(files):
        return _optimizer_files_of_ranks(files)
    paths = [universal_path(key, role) for key in save.model.trained for role in ADAM.moments]
    return [path for path in (SETTINGS, *paths) if path in files]


def _state(store: Reader, files: Files, save: ZeroSave, places: Places) -> SavedState:
    assert save.adam
    path = save.model.archive.path
    with _of_one_save(store):
        adam = save.adam()
        training = read_training(store, save, adam, places, Carried(store, path, files[path]))
        return SavedState(adam.moments, training, own_settings(save.model), save.model.dtype)


@contextlib.contextmanager
def _of_one_save(store: Reader) -> Iterator[None]:
    """A pickle can hold anything, so what does not fit shows as one of these errors."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The files in {store.url} do not make one ZeRO checkpoint ({str(error)[:200]}). Use those of one save."
        ) from error
