"""A DeepSpeed run's progress and settings, which are the same in ZeRO's files and in the universal form."""

import dataclasses
from typing import Any

from reshard.checkpoint.optimizer import Training, is_count
from reshard.checkpoint.progress import SAMPLES
from reshard.checkpoint.side_files import Carried
from reshard.containers import pickler, torchzip, unpickle
from reshard.containers.plain import read_plain
from reshard.errors import InputError
from reshard.formats.deepspeed.files import STEP, TITLE
from reshard.formats.deepspeed.model_file import ModelFile, SavedAdam, ZeroSave
from reshard.formats.trainers.state import Places
from reshard.pieces import Shape
from reshard.storage import Reader

OF_STAGE_3 = "optimizer_state_dict"  # a key that the universal form's settings have only then
_SCALER = "loss_scaler"
_VERSION = "ds_version"
_PLAIN_SETTINGS = ("dynamic_loss_scale", "overflow", "clip_grad")
_SCALERS = "deepspeed.runtime.fp16.loss_scaler"  # the module of their classes
_COUNTERS = ("global_steps", "skipped_steps")


@dataclasses.dataclass(frozen=True)
class Resumption:
    """What the universal form holds besides the tensors' values."""

    stage: str
    settings: dict[str, Any]  # ready to be pickled
    groups: list[dict[str, Any]]  # each one's "params" are numbers of partitions
    partitions: list[list[str]]  # their keys
    steps: list[int | float | None]  # theirs. A float is saved as a tensor
    counters: dict[str, Any]  # the engine's
    # These say how the source is laid out, and are no part of the run's progress.
    shapes: dict[str, Shape] = dataclasses.field(compare=False, repr=False)  # by key, without those that are tied
    frozen: list[str] = dataclasses.field(compare=False, repr=False)
    is_round_robin: bool = dataclasses.field(compare=False, repr=False)
    places: Places = dataclasses.field(compare=False, repr=False)
    model_file: Carried = dataclasses.field(compare=False, repr=False)
    parameter_storages: dict[str, str] = dataclasses.field(compare=False, repr=False)  # in that file


def read_training(store: Reader, save: ZeroSave, adam: SavedAdam, places: Places, model_file: Carried) -> Training:
    model = save.model
    groups = [read_plain(store, adam.archive, group) for group in adam.groups]
    partitions = [list(shapes) for shapes in model.partitions]
    if sorted(number for group in groups for number in group["params"]) != list(range(len(partitions))):
        raise ValueError("the parameter groups are not those of the model's file")
    aliases = model.aliases
    shapes = {key: array.shape for key, array in save.arrays.items() if key not in aliases}
    accounted = model.trained.keys() | model.buffers.keys()
    own = Resumption(
        stage=save.stage,
        settings=_settings(store, model, adam),
        groups=groups,
        partitions=partitions,
        steps=adam.steps,
        counters={name: read_plain(store, model.archive, model.state.get(name)) for name in _COUNTERS},
        shapes=shapes,
        frozen=[key for key in shapes if key not in accounted],
        is_round_robin=model.is_round_robin,
        places=places,
        model_file=model_file,
        parameter_storages=model.parameter_storages(),
    )
    stepped = [_with_step(group, adam.steps) for group in groups if group["params"]]
    if not adam.moments and any(group[STEP] for group in stepped):
        raise InputError("Its optimizer has stepped, and it holds no moments.")
    samples = model.state.get("global_samples")
    scaler = own.settings[_SCALER].state if own.settings.get("dynamic_loss_scale") else None
    counted = {SAMPLES: samples} if type(samples) is int else {}
    return Training(stepped, scaler, None, counted, 0, TITLE, own)


def own_settings(model: ModelFile) -> tuple[str, ...]:
    """What DeepSpeed's config shows of the optimizer, and its parameter groups do not."""
    optimizer = unpickle.fields(unpickle.fields(model.state.get("ds_config")).get("optimizer"))
    if unpickle.fields(optimizer.get("params")).get("adam_w_mode") is False:
        return ("weight decay as an L2 penalty",)
    return ()


def step_of(store: Reader, archive: torchzip.Archive, saved: Any) -> int | float | None:
    """torch's Adam counts in a tensor of floats, and DeepSpeed's own in an int. Each needs its kind back."""
    step = read_plain(store, archive, saved)
    if step is None:
        return None
    if not is_count(step):
        raise ValueError(f"{archive.path} has the step {step!r}")
    return float(step) if isinstance(saved, unpickle.Tensor) else int(step)


def _with_step(group: dict[str, Any], steps: list[int | float | None]) -> dict[str, Any]:
    """Some fused optimizers count in the group, and not for each parameter."""
    counted = {steps[number] for number in group["params"]}
    if len(counted) > 1:
        raise ValueError("the parts of one parameter group are at different steps")
    step = counted.pop()
    settings = {name: value for name, value in group.items() if name != "params"}
    return settings | {STEP: int(group.get(STEP, 0) if step is None else step)}


def _settings(store: Reader, model: ModelFile, adam: SavedAdam) -> dict[str, Any]:
    saved = adam.settings
    settings = {name: read_plain(store, adam.archive, saved[name]) for name in _PLAIN_SETTINGS if name in saved}
    settings[_VERSION] = read_plain(store, adam.archive, saved.get(_VERSION) or model.state.get(_VERSION))
    if _SCALER in saved or settings.get("dynamic_loss_scale"):
        settings[_SCALER] = _scaler(store, adam.archive, saved[_SCALER])
    return settings


def _scaler(store: Reader, archive: torchzip.Archive, saved: Any) -> pickler.Instance:
    module, _, name = unpickle.qualname(saved).rpartition(".")
    if module != _SCALERS or not name.isidentifier():
        raise InputError(f"Its loss scaler is a {unpickle.qualname(saved)!r}, and none of DeepSpeed's own.")
    fields = {}
    for field, value in unpickle.fields(saved).items():
        dtype = unpickle.torch_dtype(value)
        fields[field] = pickler.dtype(dtype) if dtype else read_plain(store, archive, value)
    return pickler.Instance(pickler.Global(module, name), fields)
