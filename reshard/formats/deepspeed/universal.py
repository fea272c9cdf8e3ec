"""Read a universal checkpoint, ours or ds_to_universal.py's. It has whole tensors, one to a file."""

import functools
import math

from reshard.checkpoint.optimizer import ADAM
from reshard.containers import torchzip, unpickle
from reshard.containers.blob import Blob, whole_numbers
from reshard.containers.sharded import Array
from reshard.dtypes import INTEGERS
from reshard.errors import InputError, UnfinishedError, some
from reshard.formats.deepspeed.files import MASTER, MODEL, MODEL_OF_RANK, SETTINGS, STEP, UNIVERSAL, universal_path
from reshard.formats.deepspeed.model_file import ROUND_ROBIN, ModelFile, SavedAdam, ZeroSave, frozen_of_ranks
from reshard.formats.deepspeed.training import OF_STAGE_3, step_of
from reshard.formats.format import Files
from reshard.pieces import Shape
from reshard.storage import Reader
from reshard.storage.parallel import for_each

TENSOR = "param"  # in the dict of a file that comes from stage 1 or 2


def read(store: Reader, files: Files) -> ZeroSave:
    path = MODEL if MODEL in files else MODEL_OF_RANK.format(0)
    _require_files(store, files, [path])
    model = ModelFile.read(store, files, path)
    _refuse_shuffled(store, files, model)
    trained = model.trained
    aliases = model.aliases
    buffers = model.buffers
    untrained = [key for key in model.module if key not in trained and key not in aliases]
    frozen = model.frozen
    copied = {key: frozen.get(key) for key in untrained if universal_path(key, MASTER) in files}
    arrays = _arrays(store, files, {**trained, **copied}, MASTER)
    for key, buffer in buffers.items():
        # ds_to_universal.py widens a buffer of integers to fp32 too, and under stage 3 it copies none.
        if key not in arrays or (buffer.dtype in INTEGERS and arrays[key].dtype not in INTEGERS):
            arrays[key] = buffer
    if model.is_of_a_rank and frozen.keys() - arrays.keys():  # it leaves frozen parameters in the ranks' model files
        (ranks,) = whole_numbers([model.state["dp_world_size"]])
        arrays |= frozen_of_ranks(store, files, frozen, min(ranks, len(files)))
    stage = "3" if model.is_of_a_rank else "1 or 2"
    return ZeroSave(model, model.with_aliases(arrays), stage, functools.partial(_adam, store, files, model))


def _refuse_shuffled(store: Reader, files: Files, model: ModelFile) -> None:
    """Only ds_to_universal.py leaves the number of partitions among the settings."""
    if not model.is_round_robin or model.state.get("dp_world_size") == 1:
        return
    if "partition_count" in torchzip.read_archive(store, SETTINGS, files[SETTINGS]).value:
        raise InputError(
            f"ds_to_universal.py made {store.url} from a run with {ROUND_ROBIN}, whose parameters it mixes up. "
            "Give the run's own save."
        )


def _adam(store: Reader, files: Files, model: ModelFile) -> SavedAdam:
    trained = model.trained
    known = {universal_path(key, name) for key in trained for name in (MASTER, STEP, *ADAM.moments)}
    if unknown := [path for path in files if path not in known and _key_of(path) in trained]:
        raise InputError(f"It holds {some(sorted(unknown))}, which is not Adam's state.")
    moments = {}
    if any(universal_path(key, role) in files for key in trained for role in ADAM.moments):
        moments = {role: _arrays(store, files, dict(trained), role) for role in ADAM.moments}
    archive = torchzip.read_archive(store, SETTINGS, files[SETTINGS])
    settings = archive.value
    partitions = model.partitions
    if OF_STAGE_3 in settings:
        state = settings[OF_STAGE_3]["state"]
        steps = [step_of(store, archive, state.get(number, {}).get(STEP)) for number in range(len(partitions))]
    else:
        steps = [_step_in_files(store, files, list(keys)) for keys in partitions]
    return SavedAdam(moments, archive, settings, settings["param_groups"], steps)


def _key_of(path: str) -> str | None:
    """The parameter whose state DeepSpeed takes this file for."""
    if not path.startswith(UNIVERSAL) or not path.endswith(".pt"):
        return None
    return path.removeprefix(UNIVERSAL).rpartition("/")[0]


def _step_in_files(store: Reader, files: Files, keys: list[str]) -> int | float | None:
    """The step of a group, which each of its parameters has in a file."""
    paths = [universal_path(key, STEP) for key in keys]
    if files.keys().isdisjoint(paths):
        return None

    def read_step(path: str) -> int | float | None:
        archive = torchzip.read_archive(store, path, files[path])
        return step_of(store, archive, archive.value)

    steps = set(for_each(store, read_step, _require_files(store, files, paths)))
    if len(steps) > 1:
        raise ValueError(f"the parameters of one group are at the steps {some(sorted(map(str, steps)))}")
    return steps.pop()


def _arrays(store: Reader, files: Files, shapes: dict[str, Shape | None], name: str) -> dict[str, Array]:
    """One file's tensor for each key, in its shape where that is known."""
    _require_files(store, files, [universal_path(key, name) for key in shapes])
    blobs = for_each(store, lambda key: _blob(store, files, universal_path(key, name), shapes[key]), list(shapes))
    return dict(zip(shapes, blobs, strict=True))


def _blob(store: Reader, files: Files, path: str, shape: Shape | None) -> Blob:
    archive = torchzip.read_archive(store, path, files[path])
    tensor = archive.value[TENSOR] if isinstance(archive.value, dict) else archive.value
    if not isinstance(tensor, unpickle.Tensor):
        raise ValueError(f"{path} holds no tensor")
    blob = archive.blob(tensor)
    if shape is None or blob.shape == shape:
        return blob
    if blob.shape != (math.prod(shape),) or blob.strides:  # ds_to_universal.py leaves those of stage 3 flat
        raise ValueError(f"{path} has the shape {list(blob.shape)}, and its parameter {list(shape)}")
    return blob._replace(shape=shape)


def _require_files(store: Reader, files: Files, paths: list[str]) -> list[str]:
    if missing := [path for path in paths if path not in files]:
        raise UnfinishedError(f"{store.url} lacks {some(missing)}. Copy the whole universal checkpoint.")
    return paths
