"""Lay out a step of a verl run, for a number of ranks."""

import functools
import math
import posixpath
from collections.abc import Callable

from reshard.checkpoint.gaps import lost_settings
from reshard.checkpoint.optimizer import ADAM, Training, is_state, roles_of
from reshard.checkpoint.side_files import SmallFile
from reshard.checkpoint.target import Contents, Target, WriteOptions
from reshard.containers import torchzip
from reshard.containers.documents import json_bytes
from reshard.containers.dtensor_writer import Mesh
from reshard.containers.tracker import TRACKER
from reshard.errors import InputError, some
from reshard.formats.trainers.torch_state import STEP
from reshard.formats.verl import flat, folder, rank_files
from reshard.formats.verl.model import SavedModel, StateDictItem, in_transformers, parameters_of
from reshard.formats.verl.rank_files import LocalShard, RankFiles, TrainedShard
from reshard.formats.verl.training import SCHEDULER, VerlJob
from reshard.layout import Layout

_FROM_HF = "verl also starts from a Hugging Face folder, which --to hf writes."
_NO_STATE = (
    "The target has no optimizer state, so verl loads it only with its checkpoint.load_contents set to [model]. "
    "The optimizer, the learning-rate schedule and the data loader then start afresh."
)
_NO_EXTRA = "The source has no extra_state files, so verl loads the target only without extra in its load_contents."


def write(contents: Contents, writing: WriteOptions) -> Target:
    if writing.layout != Layout():
        raise InputError("verl's FSDP has no such layout. Give --world-size, and leave out --tp, --pp and the like.")
    saved = contents.as_saved if isinstance(contents.as_saved, SavedModel) else None
    training = contents.training
    mesh = mesh_for(saved, writing)
    items = _items(contents, saved)
    version = saved.version if saved else 2
    if training:
        version = training.own.version
    place = _place(saved, contents.iteration)

    def paths(kind: str) -> list[str]:
        return [posixpath.join(place, path) for path in folder.rank_paths(kind, mesh.world_size)]

    ranks = RankFiles(contents, mesh)
    files = list(ranks.model(paths(folder.MODEL), functools.partial(_model_shards, items, mesh, version)))
    model = contents.model
    small_files = {folder.COMPANION + name: data for name, data in model.side_files.with_config(model.config).items()}
    if training:
        optimizer = _OptimizerLayout(contents, training, items, mesh)
        files += ranks.optimizer(paths(folder.OPTIMIZER), optimizer.group, optimizer.shards)
        small_files |= _extra_files(training, mesh)
    settings = json_bytes({"FSDP_version": version, "world_size": mesh.world_size})
    entry_files = {posixpath.join(place, folder.SETTINGS): settings}
    if place:
        entry_files[TRACKER] = str(contents.iteration).encode()
    return Target(
        files,
        {posixpath.join(place, path): data for path, data in small_files.items()},
        entry_files,
        folder=place,
        warnings=_warnings(training, saved, mesh),
        gaps=[*model.origin.gaps, *lost_settings("transformers", model.origin.unmapped)],
    )


def mesh_for(saved: SavedModel | None, writing: WriteOptions) -> Mesh:
    """The target's ranks. What is not given stays as a source of verl's has it, if a job can have it so."""
    source = saved.mesh if saved else None
    world_size = writing.world_size or (source.world_size if source else None)
    if world_size is None:
        raise InputError("verl loads only the files of as many ranks as its job has. Give --world-size.")
    fsdp_size = min(writing.fsdp_size or world_size, world_size)
    if not writing.fsdp_size and source and source.is_hybrid and world_size % source.fsdp_size == 0:
        fsdp_size = source.fsdp_size
    if world_size % fsdp_size:
        raise InputError(f"--fsdp-size {fsdp_size} does not divide the {world_size} ranks. Give one that does.")
    if fsdp_size == 1 < world_size:
        raise InputError("With an fsdp_size of 1 nothing is sharded, and reshard writes no such job. Give --fsdp-size.")
    return Mesh(world_size, fsdp_size, source.device if source else None)


def _place(saved: SavedModel | None, step: int) -> str:
    """The folder of the rank files. A critic's target is that folder itself, since its step is the actor's target."""
    role = saved.role if saved else folder.ACTOR
    if role == folder.CRITIC:
        return ""
    return posixpath.join(folder.step_folder(step), role).removesuffix("/")


def _items(contents: Contents, saved: SavedModel | None) -> list[StateDictItem]:
    """The source's own keys where it is verl's and they still hold the model, and otherwise those of transformers 5."""
    if saved and not saved.is_by_rows:
        raise InputError(f"The source's parameters are not cut by rows, as those of verl's FSDP are. {_FROM_HF}")
    items = saved.items() if saved else None
    if items is None or _misfits(items, contents):
        try:
            items = in_transformers(contents.model)
        except InputError as error:
            raise InputError(f"verl's files hold the model as transformers does. {error} {_FROM_HF}") from error
    if misfits := _misfits(items, contents):
        raise InputError(f"The model that verl builds has no place for {some(misfits)}. {_FROM_HF}")
    if unfilled := [item.key for item in items if not item.pieces]:
        raise InputError(f"verl needs {some(unfilled)}, which reshard leaves behind as no weight. {_FROM_HF}")
    return items


def _misfits(items: list[StateDictItem], contents: Contents) -> list[str]:
    """The weights that the items do not hold in the target's size, and those that only the items have."""
    sizes = {name: math.prod(tensor.shape) for name, tensor in contents.tensors.items() if not is_state(name)}
    for item in items:
        if not item.is_alias:
            for piece in item.pieces:
                sizes[piece.tensor] = sizes.get(piece.tensor, 0) - piece.box.size
    return [name for name, left in sizes.items() if left]


def _model_shards(items: list[StateDictItem], mesh: Mesh, version: int, shard: int) -> list[LocalShard]:
    is_sharded = version == 2 or mesh.world_size > 1
    shards = []
    for item in items:
        if is_sharded and item.shape and not item.is_buffer:
            shards.append(rank_files.by_rows(item, shard, mesh.fsdp_size))
        else:
            shards.append(rank_files.whole(item))
    return shards


class _OptimizerLayout:
    """The optimizer's parameters, as the job's FSDP will hand them to it on each rank."""

    def __init__(self, contents: Contents, training: Training, items: list[StateDictItem], mesh: Mesh) -> None:
        job: VerlJob = training.own
        if job.steps and contents.model.unedited_arch:
            raise _cannot_keep("Its parameters have made different numbers of steps, which do not follow an edit.")
        self._ranks = mesh.fsdp_size
        self._parameters = parameters_of(items)
        self._steps = {}  # of the parameters that have state
        for item in items:
            if _has_state(item, contents) and not item.is_alias:
                self._steps[item] = job.steps[item.key] if job.steps else training.groups[0][STEP]
        self.shards: Callable[[int], list[TrainedShard]]
        count = len(self._parameters)
        if job.version == 2:
            self.shards = self._dtensors
        elif job.original_parameters:
            self._shares = self._only_shares(job.wrappings)
            self.shards = self._original
        else:
            self._flat_parameters = flat.flat_parameters(self._parameters, job.wrappings[0])
            count = len(self._flat_parameters)
            self.shards = self._flat
        self.group = {name: value for name, value in training.groups[0].items() if name != STEP}
        self.group["params"] = list(range(count))

    def _dtensors(self, shard: int) -> list[TrainedShard]:
        shards = []
        for number, parameter in enumerate(self._parameters):
            if parameter in self._steps:
                local = rank_files.by_rows(parameter, shard, self._ranks)
                shards.append(TrainedShard(number, self._steps[parameter], local))
        return shards

    def _flat(self, shard: int) -> list[TrainedShard]:
        shards = []
        for number, parameter in enumerate(self._flat_parameters):
            local = rank_files.of_flat(parameter, shard, self._ranks)
            if local.item in self._steps:
                shards.append(TrainedShard(number, self._steps[local.item], local))
        return shards

    def _original(self, shard: int) -> list[TrainedShard]:
        shards = []
        for number, parameter in enumerate(self._parameters):
            share = self._shares[shard].get(parameter.key)
            if not share or parameter not in self._steps:
                continue
            local = rank_files.whole(parameter)  # one rank flattens nothing
            if self._ranks > 1:
                local = LocalShard(parameter, (len(share),), list(parameter.between(share.start, share.stop)))
            shards.append(TrainedShard(number, self._steps[parameter], local))
        return shards

    def _only_shares(self, wrappings: tuple[flat.Wrapping, ...]) -> list[dict[str, range]]:
        """Each rank's elements of each parameter, on which every wrapping that fits the source must agree."""
        possible = [flat.shares_by_key(self._parameters, wrapping, self._ranks) for wrapping in wrappings]
        if not possible or any(shares != possible[0] for shares in possible):
            raise _cannot_keep(
                "With use_orig_params, its shards do not show how FSDP wraps the model, and so how it cuts it for "
                f"{self._ranks} ranks."
            )
        return possible[0]


def _has_state(item: StateDictItem, contents: Contents) -> bool:
    roles = {roles_of(name, contents.tensors) for name in item.names}
    if roles == {()}:
        return False
    if item.is_buffer:
        raise _cannot_keep(f"It has state for {item.key}, which transformers does not train.")
    if roles != {ADAM.moments}:
        raise _cannot_keep(f"It has Adam's state for only a part of {item.key}, which is one parameter in verl.")
    return True


def _cannot_keep(cause: str) -> InputError:
    return InputError(
        f"The optimizer state cannot be kept. {cause} To convert the weights alone, give --optimizer drop."
    )


def _extra_files(training: Training, mesh: Mesh) -> dict[str, SmallFile]:
    """RNG state belongs to a rank, so it stays only with as many ranks. verl does without it."""
    job: VerlJob = training.own
    if not job.has_extra:
        return {}
    if len(job.extra_files) == mesh.world_size:
        return dict(job.extra_files)
    data = torchzip.small_archive({SCHEDULER: training.scheduler})
    return dict.fromkeys(folder.rank_paths(folder.EXTRA, mesh.world_size), data)


def _warnings(training: Training | None, saved: SavedModel | None, mesh: Mesh) -> list[str]:
    """What the job that loads the target needs, where the source's own job does not have that already."""
    warnings = []
    if not training:
        warnings.append(_NO_STATE)
    elif not training.own.has_extra:
        warnings.append(_NO_EXTRA)
    if not saved:
        warnings.append("The target is for a verl job with strategy=fsdp2.")
    if mesh.is_hybrid or (saved and saved.mesh.is_hybrid):
        warnings.append(f"The target is for a verl job with fsdp_size={mesh.fsdp_size if mesh.is_hybrid else -1}.")
    return warnings
