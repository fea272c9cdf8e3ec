"""Read the optimizer's rank files. They number the parameters and name none, so each one's place is proved.

verl hands its optimizer `module.parameters()`, as one group. The model's files give that list, and the state must fit
it in the number of parameters and in the shape of each, on every rank. Anything else is refused.
"""

import itertools
import math
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.optimizer import ADAM
from reshard.checkpoint.side_files import Carried
from reshard.containers import torchzip, unpickle
from reshard.containers.blob import Blob
from reshard.containers.dtensor import read_ranks
from reshard.containers.dtensor_writer import Mesh
from reshard.containers.sharded import Sharded, ShardRun
from reshard.errors import InputError, some
from reshard.formats.format import Files
from reshard.formats.trainers.ranks import require_ranks
from reshard.formats.trainers.state import SavedState
from reshard.formats.trainers.torch_state import MOMENTS, STEP, plain, require_adam, step_in
from reshard.formats.verl import flat, folder
from reshard.formats.verl.model import StateDictItem
from reshard.formats.verl.training import SCHEDULER, training_of
from reshard.storage import Reader
from reshard.storage.parallel import for_each

_UNNAMED = "It names no parameters"


class _ParameterState(NamedTuple):
    step: Blob | float
    moments: dict[str, Blob] | None  # by role. None where they are DTensors, which `read_ranks` joins


class _OptimizerFile(NamedTuple):
    group: dict[str, Any]
    parameters: int  # in the group
    state: dict[int, _ParameterState]  # of those that have had a gradient


class _PlacedMoments(NamedTuple):
    moments: dict[str, dict[str, Sharded]]  # by role, and then by key
    steps: dict[str, Blob | float]
    job: dict[str, Any]  # fields of VerlJob


class StateReader:
    """Its errors give the cause alone."""

    def __init__(self, store: Reader, files: Files, mesh: Mesh, parameters: list[StateDictItem]) -> None:
        self._store = store
        self._files = files
        self._mesh = mesh
        self._parameters = parameters
        self._paths = require_ranks(store, files, folder.rank_paths(folder.OPTIMIZER, mesh.world_size))

    def read(self) -> SavedState:
        first = self._rank(self._paths[0])
        if any(state.moments is None for state in first.state.values()):
            placed = self._dtensors(first)
        else:
            ranks = for_each(self._store, self._rank, self._paths[: self._mesh.fsdp_size])
            self._require_one_save(first, dict(zip(self._paths, ranks, strict=False)))
            placed = self._original(ranks) if first.parameters == len(self._parameters) else self._flat(ranks)
        if not placed.steps:
            raise InputError("The optimizer has not made a step yet.")
        distinct = list(dict.fromkeys(placed.steps.values()))
        counts = dict(zip(distinct, for_each(self._store, self._count, distinct), strict=True))
        steps = {key: counts[step] for key, step in placed.steps.items()}
        scheduler, extra = self._extra()
        return SavedState(placed.moments, training_of(first.group, steps, scheduler, **placed.job, **extra))

    def _count(self, step: Blob | float) -> int:
        return step_in(self._store, step)

    def _rank(self, path: str) -> _OptimizerFile:
        return _parsed(torchzip.read_archive(self._store, path, self._files[path]))

    def _require_one_save(self, first: _OptimizerFile, ranks: Mapping[str, _OptimizerFile]) -> None:
        def differs(rank: _OptimizerFile) -> bool:
            if rank.group != first.group or rank.parameters != first.parameters:
                return True
            number = min(rank.state.keys() & first.state.keys(), default=None)
            return number is not None and self._count(rank.state[number].step) != self._count(first.state[number].step)

        for path, is_odd in zip(ranks, for_each(self._store, differs, list(ranks.values())), strict=True):
            if is_odd:
                raise InputError(f"{self._store.name(path)} and {self._paths[0]} are not of one save.")

    def _dtensors(self, first: _OptimizerFile) -> _PlacedMoments:
        """FSDP2: each moment is sharded as its parameter is, and has its shape."""
        if first.parameters != len(self._parameters):
            raise InputError(f"{_UNNAMED}, and counts {first.parameters} where the model has {len(self._parameters)}.")
        ranks = {}

        def moments_in(archive: torchzip.Archive) -> dict[str, Any]:
            rank = _parsed(archive)
            one_parameter = dict(itertools.islice(rank.state.items(), 1))  # is enough to show the step
            ranks[archive.path] = rank._replace(state=one_parameter)
            state = archive.value["state"]
            return {f"{number}{role}": state[number][name] for number in state for name, role in MOMENTS.items()}

        arrays = read_ranks(self._store, self._files, self._paths, moments_in).arrays
        self._require_one_save(first, ranks)
        placed = _PlacedMoments({role: {} for role in ADAM.moments}, {}, {"version": 2})
        for number, state in first.state.items():
            parameter = self._parameters[number]
            placed.steps[parameter.key] = state.step
            for role, by_key in placed.moments.items():
                array = arrays[f"{number}{role}"]
                if array.shape != parameter.shape:
                    raise InputError(
                        f"{_UNNAMED}, and the state at the place of {parameter.key} has the shape {list(array.shape)}, "
                        f"and not {list(parameter.shape)}."
                    )
                by_key[parameter.key] = array
        return placed

    def _flat(self, ranks: list[_OptimizerFile]) -> _PlacedMoments:
        """FSDP1: each moment is a shard of a flat parameter. Just one way to wrap the model must give their sizes."""
        sizes = _sizes(ranks[0])
        if any(_sizes(rank) != sizes for rank in ranks):
            raise InputError(f"{_UNNAMED}, and its ranks' shards differ in size, as those of flat parameters never do.")
        fitting = {}
        for wrapping in flat.possible_wrappings(self._parameters):
            units = flat.flat_parameters(self._parameters, wrapping)
            if len(units) != ranks[0].parameters:
                continue
            if all(units[number].shard_size(len(ranks)) == size for number, size in sizes.items()):
                fitting[wrapping] = units
        if len(fitting) != 1:
            ways = "several ways" if fitting else "no way"
            raise InputError(
                f"{_UNNAMED}, and its {ranks[0].parameters} flat parameters fit {ways} to wrap the model by layers. "
                "reshard cannot follow a wrap_policy that goes by sizes or by other modules."
            )
        [(wrapping, units)] = fitting.items()
        runs = _Runs()
        for rank_number, rank in enumerate(ranks):
            for number, state in rank.state.items():
                for share in units[number].shares(rank_number, len(ranks)):
                    runs.add(share, state)
        return runs.placed({"version": 1, "wrappings": (wrapping,)})

    def _original(self, ranks: list[_OptimizerFile]) -> _PlacedMoments:
        """FSDP1 with use_orig_params: a rank has state for just those elements of a parameter that lie in its shard."""
        runs = _Runs()
        ends: dict[str, int] = {}  # of each parameter, the elements that the ranks so far hold
        saved_shares: list[dict[str, range]] = []
        for rank in ranks:
            saved_shares.append({})
            for number, size in _sizes(rank).items():
                parameter = self._parameters[number]
                if not size:
                    continue
                start = ends.get(parameter.key, 0)
                ends[parameter.key] = start + size
                saved_shares[-1][parameter.key] = range(start, start + size)
                runs.add(flat.FlatShare(parameter, start, start + size, 0), rank.state[number])
        for parameter in self._parameters:
            if ends.get(parameter.key, parameter.size) != parameter.size:
                raise InputError(
                    f"{_UNNAMED}, and the state at the place of {parameter.key} has {ends[parameter.key]} values, and "
                    f"not {parameter.size}."
                )
        wrappings = []
        for wrapping in flat.possible_wrappings(self._parameters, flat.ALIGNMENTS):
            shares = flat.shares_by_key(self._parameters, wrapping, len(ranks))
            if _with_state(shares, ends) == saved_shares:
                wrappings.append(wrapping)
        return runs.placed({"version": 1, "original_parameters": True, "wrappings": tuple(wrappings)})

    def _extra(self) -> tuple[Any, dict[str, Any]]:
        """The scheduler's state, and the fields of VerlJob for the files that hold it."""
        paths = folder.rank_paths(folder.EXTRA, self._mesh.world_size)
        if self._files.keys().isdisjoint(paths):
            return None, {"has_extra": False}
        require_ranks(self._store, self._files, paths)
        first, *others = for_each(self._store, self._scheduler_and_keys, paths)
        for path, other in zip(paths[1:], others, strict=True):
            if other != first:
                raise InputError(f"{self._store.name(path)} and {paths[0]} are not of one save.")
        scheduler, keys = first
        files = {path: Carried(self._store, path, self._files[path]) for path in paths}
        return scheduler, {"extra_files": files, "unknown_extras": tuple(sorted(keys - {SCHEDULER, "rng"}))}

    def _scheduler_and_keys(self, path: str) -> tuple[Any, set[str]]:
        archive = torchzip.read_archive(self._store, path, self._files[path])
        extra = archive.value
        if not isinstance(extra, dict) or SCHEDULER not in extra or not isinstance(extra[SCHEDULER], dict | None):
            raise InputError(f"{archive.name} has no {SCHEDULER}.")
        return plain(extra[SCHEDULER], f"The scheduler in {archive.name}"), set(map(str, extra))


class _Runs:
    """Gathers each parameter's moments from the ranks' flat shards."""

    def __init__(self) -> None:
        self._runs: dict[tuple[StateDictItem, str], list[ShardRun]] = {}
        self._steps: dict[str, Blob | float] = {}

    def add(self, share: flat.FlatShare, state: _ParameterState) -> None:
        self._steps.setdefault(share.parameter.key, state.step)
        for role, blob in (state.moments or {}).items():
            run = ShardRun(share.start, share.stop - share.start, blob, share.at)
            self._runs.setdefault((share.parameter, role), []).append(run)

    def placed(self, job: dict[str, Any]) -> _PlacedMoments:
        moments: dict[str, dict[str, Sharded]] = {role: {} for role in ADAM.moments}
        for (parameter, role), runs in self._runs.items():
            moments[role][parameter.key] = Sharded(runs[0].blob.dtype, parameter.shape, runs)
        return _PlacedMoments(moments, self._steps, job)


def _with_state(shares: list[dict[str, range]], trained: Container[str]) -> list[dict[str, range]]:
    """Each rank's shares of the parameters that have state."""
    by_rank = []
    for of_rank in shares:
        by_rank.append({key: share for key, share in of_rank.items() if key in trained})
    return by_rank


def _sizes(rank: _OptimizerFile) -> dict[int, int]:
    """The elements of each parameter's moments, where those are plain tensors."""
    sizes = {}
    for number, state in rank.state.items():
        shapes = {blob.shape for blob in (state.moments or {}).values()}
        if len(shapes) != 1:
            raise InputError(
                f"The moments of its parameter {number} are not plain tensors of one shape, as others are."
            )
        sizes[number] = math.prod(shapes.pop())
    return sizes


def _parsed(archive: torchzip.Archive) -> _OptimizerFile:
    saved = unpickle.fields(archive.value)
    groups = saved.get("param_groups")
    if not isinstance(saved.get("state"), dict) or not isinstance(groups, list):
        raise InputError(f"{archive.name} is not the state dict of one torch optimizer.")
    if len(groups) != 1:
        raise InputError(f"{_UNNAMED}, and nothing shows which of them each of its {len(groups)} groups holds.")
    group = plain(unpickle.fields(groups[0]), f"The parameter group in {archive.name}")
    numbers = group.pop("params", None)
    if not isinstance(numbers, list) or numbers != list(range(len(numbers))):
        raise InputError(f"{archive.name} does not number its parameters in order.")
    if "param_names" in group:
        raise InputError("Its group lists names, so it was not made by verl, and its order may be another.")
    strays = [str(number) for number in saved["state"] if type(number) is not int or not 0 <= number < len(numbers)]
    if strays:
        raise InputError(f"{archive.name} has state for {some(strays)}, and no such parameter.")
    state = {number: _parameter_state(archive, unpickle.fields(one)) for number, one in saved["state"].items()}
    return _OptimizerFile(group, len(numbers), state)


def _parameter_state(archive: torchzip.Archive, saved: dict[str, Any]) -> _ParameterState:
    require_adam(saved)
    step = archive.blob(saved[STEP]) if isinstance(saved[STEP], unpickle.Tensor) else saved[STEP]
    if not isinstance(step, Blob | int | float):
        raise InputError(f"A step in {archive.name} is not a number.")
    if not all(isinstance(saved[name], unpickle.Tensor) for name in MOMENTS):
        return _ParameterState(step, None)
    return _ParameterState(step, {role: archive.blob(saved[name]) for name, role in MOMENTS.items()})
