"""A save of ZeRO's ranks. The weights are the fp32 masters, flattened and cut, and the moments lie alike."""

import functools
import re
from typing import Any, NamedTuple

from reshard.checkpoint.optimizer import ADAM
from reshard.containers import torchzip
from reshard.containers.blob import Blob, whole_numbers
from reshard.containers.sharded import Array
from reshard.dtypes import SIZE
from reshard.errors import InputError, some
from reshard.formats.deepspeed.files import MODEL, MODEL_OF_RANK, STEP
from reshard.formats.deepspeed.model_file import ModelFile, SavedAdam, ZeroSave, frozen_of_ranks, refuse_auto_ep
from reshard.formats.deepspeed.partitions import by_group, by_parameter
from reshard.formats.deepspeed.training import step_of
from reshard.formats.format import Files
from reshard.formats.trainers.ranks import require_ranks
from reshard.formats.trainers.torch_state import MOMENTS
from reshard.storage import Reader
from reshard.storage.parallel import for_each

_MASTERS = re.compile(r"(?P<prefix>(bf16_)?)zero_pp_rank_[0-9]{1,6}_mp_rank_00_optim_states\.pt")
_GROUPS = {"single_partition_of_fp32_groups": "1 or 2", "fp32_flat_groups": "3"}  # and the stages that have each
_TORCH_STATE = {"1 or 2": "base_optimizer_state", "3": "optimizer_state_dict"}  # the key of torch's state dict


class _RankMasters(NamedTuple):
    """The master weights in one rank's optimizer file."""

    path: str
    stage: str
    ranks: int
    groups: list[Blob]
    paddings: Any  # after each parameter of each group


class _RankMoments(NamedTuple):
    """One entry for each of a rank's flat vectors. One that Adam has not yet stepped has no moments, and no step."""

    moments: list[dict[str, Blob]]  # by role
    steps: list[int | float | None]


def read(store: Reader, files: Files) -> ZeroSave:
    refuse_auto_ep(store, files)
    masters = _masters(store, files)
    if not masters and MODEL not in files:
        raise InputError(f"{store.url} lacks its *_optim_states.pt files, which hold the weights in ZeRO 3. Copy them.")
    stage = masters[0].stage if masters else ""
    paths = [MODEL_OF_RANK.format(rank) for rank in range(len(masters))] if stage == "3" else [MODEL]
    model = ModelFile.read(store, files, require_ranks(store, files, paths)[0])
    arrays: dict[str, Array]
    if stage == "3":  # only the module's buffers are whole
        arrays = {**model.buffers, **frozen_of_ranks(store, files, model.frozen, len(masters))}
    else:
        arrays = {key: model.archive.blob(tensor) for key, tensor in (model.module | model.fragments).items()}
    if not masters:
        return ZeroSave(model, model.with_aliases(arrays))
    arrays |= _unflattened(model, masters[0], [rank.groups for rank in masters])
    return ZeroSave(model, model.with_aliases(arrays), stage, functools.partial(_adam, store, files, model, masters))


def _unflattened(model: ModelFile, first: _RankMasters, vectors: list[list[Blob]]) -> dict[str, Array]:
    """The trained parameters' arrays, from each rank's flat vectors."""
    if first.stage == "3":
        return by_parameter(model.trained, vectors)
    groups = model.partitions
    if any(len(of_rank) != len(groups) for of_rank in vectors):
        raise ValueError("they have different numbers of parameter groups")
    arrays: dict[str, Array] = {}
    for number, shapes in enumerate(groups):
        paddings = first.paddings[number] if first.paddings else [0] * len(shapes)
        arrays |= by_group(shapes, _counts(paddings), [of_rank[number] for of_rank in vectors])
    return arrays


def _masters(store: Reader, files: Files) -> list[_RankMasters]:
    """Those of every rank, in order. There are none if the optimizer's files were removed."""
    matches = [match for match in map(_MASTERS.fullmatch, sorted(files)) if match]
    if not matches:
        return []
    first = _read_masters(store, files, matches[0].string)
    if not len(matches) <= first.ranks < 2**20:
        raise ValueError(f"{len(matches)} ranks have files, and the weights are cut in {first.ranks}")
    prefix = matches[0]["prefix"]
    paths = [f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(first.ranks)]
    require_ranks(store, files, paths)
    masters = for_each(store, lambda path: _read_masters(store, files, path), paths)
    for rank in masters:
        if rank.stage != first.stage or rank.ranks != first.ranks:
            raise ValueError(f"{rank.path} has another stage or number of ranks")
    return masters


def _read_masters(store: Reader, files: Files, path: str) -> _RankMasters:
    archive = torchzip.read_archive(store, path, files[path])
    state = archive.value["optimizer_state_dict"]
    name = next((name for name in _GROUPS if name in state), None)
    if name is None:
        raise ValueError(f"{path} has no master weights")
    counts = state["partition_count"]
    (ranks,) = set(_counts(counts if isinstance(counts, list) else [counts]))
    groups = [archive.blob(group) for group in state[name]]
    return _RankMasters(path, _GROUPS[name], ranks, groups, state.get("param_alignment_paddings"))


def _adam(store: Reader, files: Files, model: ModelFile, masters: list[_RankMasters]) -> SavedAdam:
    first = masters[0]
    ranks = for_each(store, lambda rank: _read_moments(store, files, rank), masters)
    steps = ranks[0].steps
    for of_masters, rank in zip(masters, ranks, strict=True):
        for vector, step, wanted in zip(of_masters.groups, rank.steps, steps, strict=True):
            if vector.length and step != wanted:
                raise ValueError(f"{of_masters.path} is at step {step}, and {first.path} at {wanted}")
    moments = {}
    if any(ranks[0].moments):
        for role in ADAM.moments:
            vectors = [_in_role(of_masters, rank, role) for of_masters, rank in zip(masters, ranks, strict=True)]
            moments[role] = _unflattened(model, first, vectors)
    archive = torchzip.read_archive(store, first.path, files[first.path])
    settings = archive.value["optimizer_state_dict"]
    return SavedAdam(moments, archive, settings, settings[_TORCH_STATE[first.stage]]["param_groups"], steps)


def _read_moments(store: Reader, files: Files, rank: _RankMasters) -> _RankMoments:
    archive = torchzip.read_archive(store, rank.path, files[rank.path])
    saved = archive.value["optimizer_state_dict"].get(_TORCH_STATE[rank.stage])
    if not isinstance(saved, dict):
        raise InputError(f"{rank.path} has no parameter groups: it was saved with elastic_checkpoint, or was stripped.")
    moments = []
    steps = []
    for number in range(len(rank.groups)):
        state = saved["state"].get(number, {})
        names = state.keys() - {STEP}
        if names and names != MOMENTS.keys():
            raise InputError(f"{rank.path} holds {some(sorted(names))} for its parameters, which is not Adam's state.")
        moments.append({MOMENTS[name]: archive.blob(state[name]) for name in names})
        steps.append(step_of(store, archive, state.get(STEP)))
    return _RankMoments(moments, steps)


def _in_role(masters: _RankMasters, rank: _RankMoments, role: str) -> list[Blob]:
    """A rank's vectors of one moment. Stages 1 and 2 save them with the padding that they cut off the masters."""
    vectors = []
    for master, moments in zip(masters.groups, rank.moments, strict=True):
        (size,) = master.shape
        if size and not moments:
            raise InputError(f"{masters.path} has no moments for a parameter group that has never had a gradient.")
        vector = moments.get(role, master)
        if len(vector.shape) != 1 or vector.shape[0] < size:
            raise ValueError(f"{masters.path} has a moment of the shape {list(vector.shape)} for {size} values")
        vectors.append(vector._replace(shape=(size,), length=size * SIZE[vector.dtype]))
    return vectors


def _counts(values: Any) -> list[int]:
    return [whole_numbers([value])[0] for value in values]
