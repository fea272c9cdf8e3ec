"""DeepSpeed ZeRO. The weights are the optimizer's fp32 masters, flattened and cut among the ranks."""

import re
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.details import FormatDetails
from reshard.checkpoint.inventory import OPTIMIZER_DROPPED
from reshard.containers import torchzip, unpickle
from reshard.containers.blob import Blob, whole_numbers
from reshard.containers.sharded import Array
from reshard.errors import InputError, some
from reshard.formats.format import Files
from reshard.formats.trainers.ranks import require_ranks
from reshard.formats.trainers.save import TrainerSave
from reshard.formats.trainers.zero_partitions import by_group, by_parameter
from reshard.pieces import Shape
from reshard.storage import Reader
from reshard.storage.parallel import for_each

FORMAT = "deepspeed"
_MODEL = "mp_rank_00_model_states.pt"
_MODEL_OF_RANK = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_ANY = re.compile(r"[^/]*mp_rank_[0-9]+_(model|optim)_states\.pt")
_MASTERS = re.compile(r"(?P<prefix>(bf16_)?)zero_pp_rank_[0-9]{1,6}_mp_rank_00_optim_states\.pt")
_PARALLEL = re.compile(r"(layer|expert)_[^/]*\.pt|[^/]*mp_rank_(?!00_)[0-9]+_[^/]*\.pt")
_ON_NVME = "offloaded_tensors/"
_AUTO_EP = ("ds_autoep_layers", "autoep_layers")  # in the model's state, under either name
_GROUPS = {"single_partition_of_fp32_groups": "1 or 2", "fp32_flat_groups": "3"}  # and the stages that have each


class _RankMasters(NamedTuple):
    """The master weights in one rank's optimizer file."""

    stage: str
    ranks: int
    groups: list[Blob]
    paddings: Any  # after each parameter of each group


class _Save(NamedTuple):
    arrays: dict[str, Array]
    stage: str  # of ZeRO, if the optimizer's files are there
    trained: set[str]  # the keys of the parameters that the optimizer has


def detect(files: Files) -> bool:
    return any(map(_ANY.fullmatch, files))


def read(store: Reader, files: Files, reading: ReadOptions) -> Checkpoint:
    arrays, stage, _ = _read_save(store, files)
    state = {OPTIMIZER_DROPPED: [path for path in files if path.endswith("optim_states.pt")]}
    checkpoint = TrainerSave(FORMAT, store, files, reading, state).open(arrays)
    if stage:
        checkpoint.dtype = "fp32"  # frozen weights have no masters
        checkpoint.details = FormatDetails(zero_stage=stage)
    else:
        checkpoint.warnings.append(f"{store.url} has no optimizer files, so these are not the fp32 master weights.")
    return checkpoint


def trained_arrays(store: Reader, files: Files) -> dict[str, Array]:
    """The arrays of the parameters that were not frozen, or all of them if the save does not say."""
    save = _read_save(store, files)
    return {key: array for key, array in save.arrays.items() if key in save.trained} or save.arrays


def _read_save(store: Reader, files: Files) -> _Save:
    if parallel := sorted(filter(_PARALLEL.fullmatch, files)):
        raise InputError(
            f"{store.url} holds {some(parallel)}, so it was saved with tensor, pipeline or expert parallelism, and "
            "reshard reads DeepSpeed's ZeRO alone. Export it with the trainer's own tool."
        )
    if any(path.startswith(_ON_NVME) for path in files):
        raise InputError(
            f"{store.url} was saved with NVMe offload, so its master weights are DeepSpeed's swap files in {_ON_NVME}, "
            "which reshard does not read. Load it in the job that wrote it, and call the engine's save_16bit_model."
        )
    try:
        return _arrays(store, files)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The files in {store.url} do not make one ZeRO checkpoint ({str(error)[:200]}). Use those of one save."
        ) from error


def _arrays(store: Reader, files: Files) -> _Save:
    _refuse_auto_ep(store, files)
    masters = _masters(store, files)
    stage = masters[0].stage if masters else ""
    if not masters and _MODEL not in files:
        raise InputError(f"{store.url} lacks its *_optim_states.pt files, which hold the weights in ZeRO 3. Copy them.")
    paths = [_MODEL_OF_RANK.format(rank) for rank in range(len(masters))] if stage == "3" else [_MODEL]
    require_ranks(store, files, paths)
    model = torchzip.read_archive(store, paths[0], files[paths[0]])
    arrays = _of_stage_3(store, files, paths, model, masters) if stage == "3" else _of_stages_1_and_2(model, masters)
    shared = dict(model.value.get("shared_params") or {})
    arrays |= {alias: arrays[name] for alias, name in shared.items() if name in arrays}
    trained = {name for group in model.value.get("param_shapes") or () for name in group}
    trained |= {alias for alias, name in shared.items() if name in trained}
    return _Save(arrays, stage, trained)


def _refuse_auto_ep(store: Reader, files: Files) -> None:
    """Under ZeRO 3 its files have the usual names, but each holds other experts, cut among fewer ranks."""
    path = _MODEL_OF_RANK.format(0)
    if path not in files:
        return
    state = torchzip.read_archive(store, path, files[path]).value
    if any(state.get(key) for key in _AUTO_EP):
        raise InputError(
            f"{store.url} was saved with AutoEP, which shares the experts out among the ranks, and reshard reads "
            "DeepSpeed's ZeRO alone. Join them with DeepSpeed's ds_to_universal.py, and export from that."
        )


def _of_stages_1_and_2(model: torchzip.Archive, masters: list[_RankMasters]) -> dict[str, Array]:
    """The module's own tensors are whole. The masters replace those that have one."""
    state = model.value
    arrays: dict[str, Array] = {key: model.blob(tensor) for key, tensor in _module_tensors(model).items()}
    arrays |= {key: model.blob(tensor) for key, tensor in (state.get("frozen_param_fragments") or {}).items()}
    if not masters:
        return arrays
    groups = [_shapes(group) for group in state["param_shapes"]]
    if any(len(rank.groups) != len(groups) for rank in masters):
        raise ValueError("they have different numbers of parameter groups")
    for number, shapes in enumerate(groups):
        paddings = masters[0].paddings[number] if masters[0].paddings else [0] * len(shapes)
        arrays |= by_group(shapes, _counts(paddings), [rank.groups[number] for rank in masters])
    return arrays


def _of_stage_3(
    store: Reader, files: Files, paths: list[str], model: torchzip.Archive, masters: list[_RankMasters]
) -> dict[str, Array]:
    """Only the module's buffers are whole. Frozen parameters are cut among the model files, which are `paths`."""
    state = model.value
    tensors = _module_tensors(model)
    arrays: dict[str, Array] = {key: model.blob(tensors[key]) for key in tensors if key in state["buffer_names"]}
    frozen = _shapes(state.get("frozen_param_shapes"))
    fragments = for_each(store, lambda path: _fragments(store, files, path, frozen), paths)
    if frozen:
        arrays |= by_parameter(frozen, fragments)
    trained: dict[str, Shape] = {}
    for group in state["param_shapes"]:
        trained |= _shapes(group)
    return arrays | by_parameter(trained, [rank.groups for rank in masters])


def _module_tensors(model: torchzip.Archive) -> dict[str, unpickle.Tensor]:
    return {key: value for key, value in model.value["module"].items() if isinstance(value, unpickle.Tensor)}


def _fragments(store: Reader, files: Files, path: str, frozen: dict[str, Shape]) -> list[Blob]:
    archive = torchzip.read_archive(store, path, files[path])
    return [archive.blob(archive.value["frozen_param_fragments"][key]) for key in frozen]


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
    for path, rank in zip(paths, masters, strict=True):
        if rank.stage != first.stage or rank.ranks != first.ranks:
            raise ValueError(f"{path} has another stage or number of ranks")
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
    return _RankMasters(_GROUPS[name], ranks, groups, state.get("param_alignment_paddings"))


def _counts(values: Any) -> list[int]:
    return [whole_numbers([value])[0] for value in values]


def _shapes(named: Any) -> dict[str, Shape]:
    return {str(key): whole_numbers(shape) for key, shape in (named or {}).items()}
