"""Lay out a universal checkpoint, under the source's own keys and in the form that its stage has."""

import re
import struct
from collections.abc import Iterator
from typing import Any

from reshard import gap_names
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import ADAM
from reshard.checkpoint.side_files import CONFIG, SmallFile
from reshard.checkpoint.target import Contents, Directory, FileSection, OutArray, OutFile, Target, WriteOptions
from reshard.containers import pickler, torchzip
from reshard.containers.hollow import hollowed
from reshard.errors import InputError, some
from reshard.formats.deepspeed.files import MASTER, SETTINGS, STEP, TRACKERS, universal_path
from reshard.formats.deepspeed.model_file import ROUND_ROBIN
from reshard.formats.deepspeed.training import OF_STAGE_3, Resumption
from reshard.formats.deepspeed.universal import TENSOR
from reshard.formats.trainers.state import in_role
from reshard.gaps import Gap
from reshard.layout import Layout
from reshard.pieces import Piece

_FOLDER_NAME = re.compile(r"\w[\w.\-]{0,250}")


def check_keeping(source: Checkpoint, writing: WriteOptions) -> list[str]:
    """Refuse a source that is no longer the model which DeepSpeed's own keys and groups describe."""
    if source.edits or source.filled:
        raise InputError("DeepSpeed's parameter groups are those of the model as it was saved, so it cannot be edited.")
    return []


def write(contents: Contents, writing: WriteOptions) -> Target:
    if writing.layout != Layout():
        raise InputError("A universal checkpoint loads at any size. Leave out --tp, --pp, --ep and the like.")
    if contents.training is None:
        raise InputError(
            "--to deepspeed writes a DeepSpeed run with its optimizer state. Give a step's global_stepN folder, with "
            "its *_optim_states.pt files. For the weights alone use --to hf, which DeepSpeed starts from."
        )
    own: Resumption = contents.training.own
    trained = {key for keys in own.partitions for key in keys}
    _require_writable(own, trained)
    folder = f"global_step{contents.iteration}"
    model = contents.model
    side_files = model.side_files.with_config(model.side_files.config() or model.config)
    small: dict[str, SmallFile] = {f"{folder}/{path}": data for path, data in _small_files(own)}
    entry = {CONFIG: bytes(side_files.pop(CONFIG))} if CONFIG in side_files else {}
    # With `latest` too, a job that lacks load_universal fails. Without it, that job would start afresh.
    entry |= dict.fromkeys(TRACKERS, folder.encode())
    files = list(_TensorFiles(contents, own, folder).of(trained))
    return Target(files, side_files | small, entry, folder, warnings=_warnings(own), gaps=_gaps(own))


def _require_writable(own: Resumption, trained: set[str]) -> None:
    if lost := sorted(key for key in trained if not own.places[key] and all(own.shapes[key])):
        raise InputError(f"DeepSpeed trains {some(lost)}, which this conversion leaves out. Leave out --mtp drop.")
    if unfit := [key for key in own.shapes if not _FOLDER_NAME.fullmatch(key)]:
        raise InputError(f"The universal form has a folder for each key, and none can be named {some(unfit)}.")


def _gaps(own: Resumption) -> list[Gap]:
    gaps = []
    if own.is_round_robin:
        sentence = (
            f"The run has {ROUND_ROBIN}, under which DeepSpeed loads a universal checkpoint into the wrong parameters, "
            "with no error. Turn it off in the job that resumes."
        )
        gaps.append(Gap(gap_names.ROUND_ROBIN_GRADIENTS, sentence))
    if own.frozen:
        sentence = (
            f"DeepSpeed loads no frozen parameter from a universal checkpoint. The target holds {some(own.frozen)}, "
            "but the job must start from a model that has them."
        )
        gaps.append(Gap(gap_names.FROZEN_PARAMETERS, sentence))
    return gaps


def _warnings(own: Resumption) -> list[str]:
    warnings = ['To resume, set "checkpoint": {"load_universal": true} in DeepSpeed\'s config.']
    if own.stage == "3" and "lr" not in _shared_settings(own.groups):
        warnings.append(
            "The parameter groups have different learning rates. Before 0.20.4, DeepSpeed takes the first step after "
            "resuming at the rates that the job starts with."
        )
    return warnings


def _shared_settings(groups: list[dict[str, Any]]) -> dict[str, Any]:
    """The settings in which all parameter groups agree."""
    first, *others = groups
    return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}


class _TensorFiles:
    """A file for each weight, and for each moment."""

    def __init__(self, contents: Contents, own: Resumption, folder: str) -> None:
        self._contents = contents
        self._own = own
        self._folder = folder
        self._arrays: dict[tuple[Piece, ...], OutArray] = {}  # two keys of one tensor must share its array

    def of(self, trained: set[str]) -> Iterator[OutFile]:
        for key, pieces in self._own.places.items():
            if not pieces or key not in self._own.shapes:
                continue
            yield self._file(key, MASTER, pieces, key in trained)
            for role in ADAM.moments:
                if key in trained and pieces[0].tensor + role in self._contents.tensors:
                    yield self._file(key, role, in_role(pieces, role), True)

    def _file(self, key: str, name: str, pieces: list[Piece], is_trained: bool) -> OutFile:
        shape = self._own.shapes[key]
        array = self._arrays.setdefault(tuple(pieces), self._contents.array(key, shape, pieces))
        if is_trained and array.dtype != "fp32":  # DeepSpeed can keep its masters and moments in 16 bits
            raise InputError(
                f"A universal checkpoint holds its state in fp32, and the {name.removeprefix('#')} of {key} is "
                f"{array.dtype}. For the weights alone, use --to hf."
            )
        tensor = pickler.tensor("0", array.dtype, shape)
        frame = torchzip.frame(tensor if self._own.stage == "3" else {TENSOR: tensor}, [array.size])
        path = f"{self._folder}/{universal_path(key, name)}"
        directory = FileSection((path, "directory"), [Directory(frame.tail, frame.crc_at)])
        return OutFile(path, [FileSection(path, [frame.before[0], array]), directory])


def _small_files(own: Resumption) -> Iterator[tuple[str, SmallFile]]:
    # The model's file has the scheduler, the counters, the buffers and whatever the user's script has added.
    source = own.model_file
    yield source.path, hollowed(source.store, source.path, source.info, own.parameter_storages) or source
    if own.stage == "3":
        yield SETTINGS, _settings_of_stage_3(own)
        return
    settings = own.settings | {"param_groups": own.groups, "param_group_param_names": own.partitions}
    yield SETTINGS, torchzip.small_archive(settings)
    yield from _step_files(own)


def _settings_of_stage_3(own: Resumption) -> bytes:
    """The file of the optimizer's settings, which under stage 3 has the steps too."""
    state = {}
    records = []
    for number, step in enumerate(own.steps):
        if step is not None:
            pickled, its_records = _step(step, str(number))
            state[number] = {STEP: pickled}
            records += its_records
    # Only DeepSpeed before 0.20.4 reads these groups, and it gives the first one's settings to all of a job's.
    # Without those that differ, such as weight decay, each of the job's groups keeps its own.
    groups = [_shared_settings(own.groups) | {"params": group["params"]} for group in own.groups]
    settings = own.settings | {
        "param_groups": own.groups,
        OF_STAGE_3: {"state": state, "param_groups": groups},
        "zero3_sub_group_params": dict(enumerate(own.partitions)),
    }
    return torchzip.small_archive(settings, records)


def _step_files(own: Resumption) -> Iterator[tuple[str, bytes]]:
    """Under stages 1 and 2, each parameter has its group's step in a file."""
    for number, (keys, step) in enumerate(zip(own.partitions, own.steps, strict=True)):
        if step is None:
            continue
        pickled, records = _step(step, str(number))
        data = torchzip.small_archive(pickled, records)
        for key in keys:
            yield universal_path(key, STEP), data


def _step(step: int | float, record: str) -> tuple[Any, list[tuple[str, bytes]]]:
    """What to pickle for a step, and the record that this needs."""
    if not isinstance(step, float):
        return step, []
    return pickler.tensor(record, "fp32", ()), [(record, struct.pack("<f", step))]
