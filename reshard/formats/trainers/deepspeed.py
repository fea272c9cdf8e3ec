"""DeepSpeed ZeRO. The weights are the optimizer's fp32 masters, flattened and cut among the ranks."""

import bisect
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.details import FormatDetails
from reshard.checkpoint.inventory import OPTIMIZER_DROPPED
from reshard.containers import torchzip, unpickle
from reshard.containers.blob import Blob, whole_numbers
from reshard.containers.sharded import Array, Run, Sharded
from reshard.dtypes import SIZE
from reshard.errors import InputError, some
from reshard.formats.format import Files
from reshard.formats.trainers.common import Saved
from reshard.formats.trainers.ranks import require_ranks
from reshard.pieces import Shape, new
from reshard.storage import Reader
from reshard.storage.parallel import for_each

FORMAT = "deepspeed"
_MODEL = "mp_rank_00_model_states.pt"
_MODEL_OF_RANK = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
_ANY = re.compile(r"[^/]*mp_rank_[0-9]+_(model|optim)_states\.pt")
_MASTERS = re.compile(r"((?:bf16_)?)zero_pp_rank_([0-9]{1,6})_mp_rank_00_optim_states\.pt")
_PARALLEL = re.compile(r"(layer|expert)_[^/]*\.pt|[^/]*mp_rank_(?!00_)[0-9]+_[^/]*\.pt")
_GROUPS = {"single_partition_of_fp32_groups": "1 or 2", "fp32_flat_groups": "3"}  # and the stages that have each


class Flat:
    """Vectors, taken as one."""

    def __init__(self, vectors: Sequence[Blob]) -> None:
        if any(len(blob.shape) != 1 or blob.strides or blob.dtype != vectors[0].dtype for blob in vectors):
            raise ValueError("a partition is not a plain vector")
        self.dtype = vectors[0].dtype
        self.sizes = [blob.shape[0] for blob in vectors]
        self._vectors, self._starts = vectors, [0, *itertools.accumulate(self.sizes)]

    def runs(self, first: int, count: int, to: int = 0) -> Iterator[Run]:
        """These elements, as those of a parameter from its element `to`."""
        number = bisect.bisect_right(self._starts, first) - 1
        size = SIZE[self.dtype]
        while count > 0:
            whole = self._vectors[number]
            skipped = first - self._starts[number]
            if length := min(count, self.sizes[number] - skipped):
                place = whole.path, whole.offset + skipped * size, length * size
                yield new(Run, (to, length, new(Blob, (*place, self.dtype, (length,), *whole[5:])), 0, 1))
            number = number + 1
            first = first + length
            count = count - length
            to = to + length


class Masters(NamedTuple):
    """One rank's."""

    stage: str
    ranks: int
    groups: list[Blob]
    paddings: Any  # after each parameter of each group


def detect(files: Files) -> bool:
    return any(map(_ANY.fullmatch, files))


def read(store: Reader, files: Files, reading: ReadOptions) -> Checkpoint:
    if parallel := sorted(filter(_PARALLEL.fullmatch, files)):
        raise InputError(
            f"{store.url} holds {some(parallel)}, so it was saved with tensor, pipeline or expert parallelism, and "
            "reshard reads DeepSpeed's ZeRO alone. Export it with the trainer's own tool."
        )
    try:
        arrays, stage = _arrays(store, files)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The files in {store.url} do not make one ZeRO checkpoint ({str(error)[:200]}). Use those of one save."
        ) from error
    state = {OPTIMIZER_DROPPED: [path for path in files if path.endswith("optim_states.pt")]}
    checkpoint = Saved(FORMAT, store, files, reading, state).open(arrays)
    if stage:
        checkpoint.dtype = "fp32"  # frozen weights have no masters
        checkpoint.details = FormatDetails(zero_stage=stage)
    else:
        checkpoint.warnings.append(f"{store.url} has no optimizer files, so these are not the fp32 master weights.")
    return checkpoint


def _arrays(store: Reader, files: Files) -> tuple[dict[str, Array], str]:
    masters = _masters(store, files)
    split = masters[0].stage == "3" if masters else _MODEL not in files
    if split and not masters:
        raise InputError(f"{store.url} lacks its *_optim_states.pt files, which hold the weights in ZeRO 3. Copy them.")
    paths = require_ranks(store, files, [*map(_MODEL_OF_RANK.format, range(len(masters)))] if split else [_MODEL])
    archive = torchzip.read_archive(store, paths[0], files[paths[0]])
    state = archive.value
    module = {key: value for key, value in state["module"].items() if isinstance(value, unpickle.Tensor)}
    arrays: dict[str, Array] = {
        key: archive.blob(value) for key, value in module.items() if not split or key in state["buffer_names"]
    }
    groups = [_shapes(group) for group in state["param_shapes"]] if masters else []
    if split:
        frozen = _shapes(state.get("frozen_param_shapes"))
        shares = for_each(store, lambda path: _fragments(store, files, path, frozen), paths)
        arrays |= _by_parameter(frozen, shares) if frozen else {}
        arrays |= _by_parameter(dict(itertools.chain(*(g.items() for g in groups))), [m.groups for m in masters])
    else:
        arrays |= {key: archive.blob(value) for key, value in (state.get("frozen_param_fragments") or {}).items()}
        if any(len(rank.groups) != len(groups) for rank in masters):
            raise ValueError("they have different numbers of parameter groups")
        for number, shapes in enumerate(groups):
            paddings = masters[0].paddings[number] if masters[0].paddings else [0] * len(shapes)
            arrays |= _by_group(shapes, _counts(paddings), [rank.groups[number] for rank in masters])
    shared = state.get("shared_params") or {}
    arrays |= {alias: arrays[name] for alias, name in dict(shared).items() if name in arrays}
    return arrays, masters[0].stage if masters else ""


def _counts(values: Any) -> list[int]:
    return [whole_numbers([value])[0] for value in values]


def _shapes(named: Any) -> dict[str, Shape]:
    return {str(key): whole_numbers(shape) for key, shape in (named or {}).items()}


def _masters(store: Reader, files: Files) -> list[Masters]:
    def one(path: str) -> Masters:
        archive = torchzip.read_archive(store, path, files[path])
        state = archive.value["optimizer_state_dict"]
        name = next((name for name in _GROUPS if name in state), "master weights")
        counts = state["partition_count"]
        (ranks,) = set(_counts(counts if isinstance(counts, list) else [counts]))
        return Masters(_GROUPS[name], ranks, [*map(archive.blob, state[name])], state.get("param_alignment_paddings"))

    if not (found := [*filter(None, map(_MASTERS.fullmatch, sorted(files)))]):
        return []
    first = one(found[0][0])
    if not len(found) <= first.ranks < 2**20:
        raise ValueError(f"{len(found)} ranks have files, and the weights are cut in {first.ranks}")
    paths = [f"{found[0][1]}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(first.ranks)]
    masters = for_each(store, one, require_ranks(store, files, paths))
    if odd := [path for path, rank in zip(paths, masters, strict=True) if rank[:2] != first[:2]]:
        raise ValueError(f"{odd[0]} has another stage or number of ranks")
    return masters


def _fragments(store: Reader, files: Files, path: str, frozen: dict[str, Shape]) -> list[Blob]:
    archive = torchzip.read_archive(store, path, files[path])
    return [archive.blob(archive.value["frozen_param_fragments"][key]) for key in frozen]


def _by_group(shapes: dict[str, Shape], paddings: list[int], shares: list[Blob]) -> dict[str, Array]:
    """Stages 1 and 2: a group's parameters lie end to end, and the whole is cut. Only its end may be left out."""
    flat = Flat(shares)
    arrays = dict[str, Array]()
    at = 0
    total = sum(map(math.prod, shapes.values())) + sum(paddings)
    held = sum(flat.sizes)
    full = flat.sizes[0]
    step = 2 * len(shares)
    even = flat.sizes == [min(max(held - rank * full, 0), full) for rank in range(len(shares))]
    if not even or -(-total // step) != -(-held // step) or held < total - sum(paddings[-1:]):
        raise ValueError(
            f"the ranks hold {held} values of a group of {total}, in parts of {some(map(str, flat.sizes))}"
        )
    for (key, shape), padding in zip(shapes.items(), paddings, strict=True):
        arrays[key] = Sharded(flat.dtype, shape, list(flat.runs(at, math.prod(shape))))
        at += math.prod(shape) + padding
    return arrays


def _by_parameter(shapes: dict[str, Shape], shares: list[list[Blob]]) -> dict[str, Array]:
    """Stage 3: each parameter is padded and cut, and a rank's parts lie end to end."""
    steps = {key: -(-math.prod(shape) // len(shares)) for key, shape in shapes.items()}
    ranks = [Flat(vectors) for vectors in shares]
    arrays = dict[str, Array]()
    at = 0
    for number, rank in enumerate(ranks):
        if sum(rank.sizes) != sum(steps.values()):
            raise ValueError(f"rank {number} holds {sum(rank.sizes)} values, and should hold {sum(steps.values())}")
    for key, step in steps.items():
        size = math.prod(shapes[key])
        runs = (rank.runs(at, min(step, size - n * step), n * step) for n, rank in enumerate(ranks))
        arrays[key] = Sharded(ranks[0].dtype, shapes[key], list(itertools.chain(*runs)))
        at += step
    return arrays
