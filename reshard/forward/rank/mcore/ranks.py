"""Megatron's mp_rank files, read as data.

At the saved layout each rank reads the one file that Megatron would open for it. At any other, a weight is put
together from the files that hold it, and cut again. The TP ranks' copies of a weight are compared. Those of other
EP ranks are left to the bytes check, since each holds all the dense weights.
"""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state as mpu

from reshard.containers import torchzip, unpickle
from reshard.containers.blob import Blob
from reshard.errors import InputError, some
from reshard.forward import configs
from reshard.forward.arguments import PATTERN, UNTIED, table_rows
from reshard.forward.modules import FINAL_NORM, HEAD, TABLE
from reshard.forward.rank.ahead import Extent, extents_of
from reshard.forward.rank.mcore import hybrid
from reshard.forward.rank.mcore.model import placement
from reshard.forward.rank.mcore.source import Complain, Source, WantedWeight, in_any_release, spellings
from reshard.forward.rank.tensors import Tensor, are_equal, box_extents, list_files, precision_of, read_box, read_whole
from reshard.forward.records import RankSurvey
from reshard.forward.request import Side
from reshard.layout import Layout, expand
from reshard.storage.parallel import for_each


class Seat(NamedTuple):
    """A saved rank's place in its pipeline stage."""

    tp: int
    ep: int
    etp: int


class StoredCopy(NamedTuple):
    """What one file holds of one weight."""

    label: str  # the file and the name there
    blob: Blob
    expert: int | None = None  # its index, where one array holds all of a rank's experts
    transposed: bool = False
    is_read: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.blob.shape if self.expert is None else self.blob.shape[1:]
        return shape[::-1] if self.transposed else shape


class _ShardLookup(NamedTuple):
    """A file that should hold a shard of a weight, and the names to try there."""

    shard: int
    path: str
    names: list[str]
    is_read: bool = True


class RankSource(Source):
    def __init__(self, side: Side, layout: Layout, beside: Source | None = None) -> None:
        """`beside` is the source of another part of the model, which has opened some of the files."""
        self._side = side
        self._args = side.megatron_args
        self._saved = side.layout
        self._layout = layout
        self._files = list_files(side.store)
        self._opened: dict[str, dict[str, Blob | None]] = dict(beside._opened) if isinstance(beside, RankSource) else {}
        self._shards: dict[str, list[list[StoredCopy]]] = {}  # by weight: its shards in order, each with its copies
        self._as_saved = layout == self._saved and not self._moves_layers()
        self._seats = [_this_seat()] if self._as_saved else _seats_to_read(self._saved, layout)
        self._places = {} if configs.is_tower(side.config) else placement(side)
        self._prefix = configs.language_prefix(side.config)
        if not self._as_saved:
            paths = {self._path(seat, pp) for seat in self._seats for pp in range(self._saved.pp)}
            for_each(side.store, self._open, paths)
        self._first = self._open(self._path(Seat(0, 0, 0), 0))
        self.precision = precision_of((blob.dtype, blob.shape) for blob in self._first.values() if blob)

    def suits_engine(self) -> bool:
        return any(name.endswith("layer_norm_weight") and "/vision_" not in name for name in self._first)

    def survey(self, chunks: list[Any], wanted: list[WantedWeight], survey: RankSurvey) -> None:
        renamed = False
        for weight in wanted:
            shards = self._find_shards(weight, survey)
            self._shards[str(weight)] = [[copy for copy in copies if copy.is_read] for copies in shards]
            endings = tuple(f"/{self._prefix}{name}" for name in in_any_release(weight.name))
            for copy in itertools.chain(*shards):
                survey.claimed.add(copy.label)
                if not copy.label.endswith(endings):
                    renamed = True
        runs_mtp = bool(survey.shape.mtp_layers)
        survey.unclaimed = self._needed_labels(runs_mtp) - survey.claimed
        if self._args.get("mtp_num_layers") and not runs_mtp:
            survey.unexercised.append("the MTP layers")
        if not self._as_saved:
            survey.unexercised.append("the rank files' _extra_state, since they were read at another layout")
        elif renamed:
            survey.spec += ", with names from the other spec"
            survey.unexercised.append("the rank files' _extra_state, which belongs to the other layer spec")
        else:
            self._check_extra_state(chunks, survey)

    def fill(self, weight: WantedWeight, out: Tensor, complain: Complain) -> None:
        first = self._shards[str(weight)][0][0]
        if weight.rows is not None and weight.sharding.axis is not None:
            self._fill_slab(weight, out, complain)
            return
        if self._as_saved and first.shape == out.shape and first.expert is None:
            read_box(self._side.store, first.blob, [0] * out.ndim, out)
            return
        joined = self._joined(weight, out, complain)
        if weight.sharding.axis is not None and joined.shape != out.shape:
            joined = self._cut(weight, joined, out)
        out.copy_(joined)

    def extents(self, weight: WantedWeight) -> list[Extent]:
        extents = []
        if weight.rows is not None and weight.sharding.axis is not None:
            for copies, first, rows in self._slab_parts(weight):
                for copy in copies:
                    extents += box_extents(copy.blob, [first, 0], [len(rows), copy.shape[1]])
            return extents
        for copy in itertools.chain(*self._shards[str(weight)]):
            if copy.expert is None:
                extents += extents_of(copy.blob)
            else:
                extents += box_extents(copy.blob, [copy.expert, 0, 0], [1, *copy.blob.shape[1:]])
        return extents

    def _slab_parts(self, weight: WantedWeight) -> Iterator[tuple[list[StoredCopy], int, range]]:
        """For each saved shard that has rows of a slab: its copies, the first such row there, and those in the slab."""
        assert weight.rows is not None
        start = weight.rows.start
        if not self._as_saved:  # where only this rank's own shard is known
            start += len(weight.empty) * weight.share()
        shard_start = 0
        for copies in self._shards[str(weight)]:
            shard_stop = shard_start + copies[0].shape[0]
            low = max(start, shard_start)
            high = min(start + len(weight.rows), shard_stop)
            if low < high:
                yield copies, low - shard_start, range(low - start, high - start)
            shard_start = shard_stop

    def _fill_slab(self, weight: WantedWeight, out: Tensor, complain: Complain) -> None:
        filled = 0
        for (first_copy, *other_copies), first, rows in self._slab_parts(weight):
            part = out[rows.start : rows.stop]
            read_box(self._side.store, first_copy.blob, [first, 0], part)
            for copy in other_copies:
                other = torch.empty_like(part)
                read_box(self._side.store, copy.blob, [first, 0], other)
                if not are_equal(part, other):
                    complain(_unequal(first_copy, copy))
            filled = rows.stop
        out[filled:].zero_()  # the running layout pads the vocabulary further

    def _moves_layers(self) -> bool:
        """Whether the check runs some layer of a hybrid model on another stage than the one that saved it."""
        if not self._args.get(PATTERN):
            return False
        return hybrid.counts(self._args, self._saved) != hybrid.run_counts(self._args, self._saved)

    def _find_shards(self, weight: WantedWeight, survey: RankSurvey) -> list[list[StoredCopy]]:
        """Every copy of each of a weight's shards. One that is missing or misshapen goes into the survey."""
        copies: dict[int, list[StoredCopy]] = {}
        shapes = self._stored_shapes(weight)
        lookups = self._lookups(weight)
        if weight.name == TABLE and survey.shape.mtp_layers:
            lookups += self._mtp_copies()
        for shard, path, names, is_read in lookups:
            copy = self._find(path, names, weight)
            if copy is None:
                fault = f"{path} lacks {names[0]!r}." if path in self._files else f"{path} is missing."
                survey.add_problem(fault, weight.layer, weight.expert)
                continue
            copies.setdefault(shard, []).append(copy._replace(is_read=is_read))
            if copy.shape not in shapes:
                fault = f"{copy.label!r} has the shape {list(copy.shape)}, not {list(shapes[0])}."
                survey.add_problem(fault, weight.layer, weight.expert)
        return [copies[shard] for shard in sorted(copies)]

    def _needed_labels(self, runs_mtp: bool) -> set[str]:
        """The tensors of the files opened so far that some rank must ask for."""
        labels = set()
        for path, entries in self._opened.items():
            labels |= {f"{path}:{name}" for name, blob in entries.items() if blob and not name.endswith("_extra_state")}
        if not runs_mtp:
            labels = {label for label in labels if f"/{self._prefix}mtp." not in label}
        if self._args.get("mtp_num_layers") and not runs_mtp:  # their stage has a copy of the embedding
            labels = {label for label in labels if not label.endswith(TABLE)}
        return labels

    def _joined(self, weight: WantedWeight, out: Tensor, complain: Complain) -> Tensor:
        """The weight from its stored shards: whole, or at the saved layout this rank's share if that fits `out`."""
        shards = self._shards[str(weight)]
        axis = weight.sharding.axis
        if axis is None or self._is_whole(weight, shards[0][0]):
            return self._agreed(list(itertools.chain(*shards)), complain)
        if self._as_saved:
            share = self._agreed(shards[0], complain)
            if share.shape == out.shape:
                return share
            # The local spec splits MLA's down projections, and Transformer Engine does not.
            shares = [torch.empty_like(share, device=out.device) for _ in range(self._layout.tp)]
            torch.distributed.all_gather(shares, share.to(out.device), mpu.get_tensor_model_parallel_group())
            return torch.cat(shares)
        by_shard = [self._sections(weight, self._agreed(copies, complain)) for copies in shards]
        by_section = zip(*by_shard, strict=True)
        return torch.cat(list(itertools.chain(*by_section)), axis)

    def _sections(self, weight: WantedWeight, tensor: Tensor) -> Tensor:
        """A fused weight's parts, such as gate and up. Each rank has its share of every one."""
        sizes = weight.sharding.sections(self._args)
        return tensor.split([len(tensor) * size // sum(sizes) for size in sizes])

    def _cut(self, weight: WantedWeight, whole: Tensor, out: Tensor) -> Tensor:
        """This rank's share of a whole weight, at the running layout."""
        ways = weight.ways(self._layout)
        sections = self._sections(weight, whole)
        return torch.cat([section.chunk(ways, weight.sharding.axis)[weight.share()] for section in sections])

    def _agreed(self, copies: list[StoredCopy], complain: Complain) -> Tensor:
        """The first copy's values, with a complaint for each other copy that differs."""
        first = self._read(copies[0])
        for copy in copies[1:]:
            if not are_equal(first, self._read(copy)):
                complain(_unequal(copies[0], copy))
        return first

    def _read(self, copy: StoredCopy) -> Tensor:
        if copy.expert is None:
            return read_whole(self._side.store, copy.blob)
        out = torch.empty(1, *copy.blob.shape[1:])
        read_box(self._side.store, copy.blob, [copy.expert, 0, 0], out)
        return out[0].T if copy.transposed else out[0]

    def _is_whole(self, weight: WantedWeight, copy: StoredCopy) -> bool:
        """Whether a weight that only the local spec cuts is stored as Transformer Engine keeps it."""
        return bool(weight.sharding.duplicated_rows) and copy.shape == self._stored_shapes(weight)[-1]

    def _stored_shapes(self, weight: WantedWeight) -> list[tuple[int, ...]]:
        """The shapes that a file may hold for this weight."""
        shape = list(weight.empty.shape)
        axis = weight.sharding.axis
        if axis is None:
            return [tuple(shape)]
        if weight.sharding.duplicated_rows:
            rows = weight.sharding.duplicated_rows(self._args)
            return [(rows // self._saved.tp, *shape[1:]), (rows, *shape[1:])]
        saved_ways = weight.ways(self._saved)
        shape[axis] = shape[axis] * weight.ways(self._layout) // saved_ways
        if weight.name in (TABLE, HEAD):
            shape[0] = math.ceil(table_rows(self._args) / saved_ways)
        return [tuple(shape)]

    def _lookups(self, weight: WantedWeight) -> list[_ShardLookup]:
        """Where to look for each shard of a weight, and for each copy of that."""
        path = weight.path
        if weight.position is None:
            vpp, pp = divmod(self._outer_stage(weight.name), self._saved.pp)
        else:
            pp, vpp, number = self._places[weight.position]
            path = re.sub(r"\d+", str(number), path, count=1)
        prefix = self._chunk(vpp) + path
        if weight.expert is None:
            names = spellings(prefix + weight.leaf)
            return self._dense_lookups(pp, names) + self._tied_copies(weight)
        ep, index = divmod(weight.expert, self._args["num_experts"] // self._saved.ep)
        names = spellings(f"{prefix}local_experts.{index}.{weight.leaf}") + spellings(f"{prefix}{weight.leaf}{index}")
        return [_ShardLookup(seat.etp, self._path(seat, pp), names) for seat in self._seats if seat.ep == ep]

    def _outer_stage(self, name: str) -> int:
        """The saved stage of a weight outside the decoder's layers, counted over all virtual stages."""
        saved = self._saved
        if name.startswith("embedding."):
            return 0
        if name.startswith("mtp.") and saved.pipeline_layout and "m" in saved.pipeline_layout:
            return next(index for index, stage in enumerate(expand(saved.pipeline_layout)) if "m" in stage)
        if self._args.get("mtp_num_layers") and name.startswith(FINAL_NORM.removesuffix("weight")):
            last_layer = self._places[self._args["num_layers"] - 1]  # the norm then follows it
            return last_layer.vpp * saved.pp + last_layer.pp
        return saved.vpp * saved.pp - 1

    def _tied_copies(self, weight: WantedWeight) -> list[_ShardLookup]:
        """With tied embeddings, a saved pipeline has a second copy, which a run without a pipeline must still see."""
        if weight.name != TABLE or self._args[UNTIED] or self._layout.pp > 1 or self._saved.pp == 1:
            return []
        names = [self._chunk(self._saved.vpp - 1) + name for name in (HEAD, TABLE)]
        return self._dense_lookups(self._saved.pp - 1, names)

    def _mtp_copies(self) -> list[_ShardLookup]:
        """The MTP layers of a later stage look their tokens up in a copy of the embedding."""
        stage = self._outer_stage("mtp.")
        vpp, pp = divmod(stage, self._saved.pp)
        return self._dense_lookups(pp, [self._chunk(vpp) + TABLE]) if stage else []

    def _dense_lookups(self, pp: int, names: list[str]) -> list[_ShardLookup]:
        """Every file of a stage has a shard of a dense weight. Those of the first TP ranks make it whole."""
        return [
            _ShardLookup(seat.tp, self._path(seat, pp), names, is_read=number < self._saved.tp)
            for number, seat in enumerate(self._seats)
        ]

    def _find(self, path: str, names: list[str], weight: WantedWeight) -> StoredCopy | None:
        entries = self._open(path)
        if weight.name == HEAD and not self._args[UNTIED]:
            names = [*names, names[0].replace(HEAD, TABLE)]
        for name in names:
            if blob := entries.get(name):
                return StoredCopy(f"{path}:{name}", blob)
        if weight.expert is None:
            return None
        return self._find_in_stack(path, names[-1])

    def _find_in_stack(self, path: str, grouped_name: str) -> StoredCopy | None:
        """An expert's weight in an array that holds those of all the rank's experts."""
        match = re.fullmatch(r"(.+\.)linear_fc(\d)\.weight(\d+)", grouped_name)
        if match is None:
            return None
        prefix, linear, index = match.groups()
        entries = self._open(path)
        experts = self._args["num_experts"] // self._saved.ep
        name = f"{prefix}linear_fc{linear}.weight"
        if blob := entries.get(name):
            return StoredCopy(f"{path}:{name}", blob, int(index)) if blob.shape[0] == experts else None
        name = f"{prefix}weight{linear}"
        if blob := entries.get(name):  # declared as a matrix, but laid out by expert
            hidden = self._args["hidden_size"]
            width = math.prod(blob.shape) // (experts * hidden)
            shape = (experts, hidden, width) if linear == "1" else (experts, width, hidden)
            return StoredCopy(f"{path}:{name}", blob._replace(shape=shape), int(index), transposed=True)
        return None

    def _check_extra_state(self, chunks: list[Any], survey: RankSurvey) -> None:
        for index, chunk in enumerate(chunks):
            if index < self._saved.vpp:
                vpp = index
                pp = mpu.get_pipeline_model_parallel_rank()
            else:  # the MTP layers follow the chunks
                vpp, pp = divmod(self._outer_stage("mtp."), self._saved.pp)
            path = self._path(self._seats[0], pp)
            names = [self._chunk(vpp) + name for name in chunk.state_dict() if name.endswith("_extra_state")]
            lacking = [name for name in names if self._open(path).keys().isdisjoint(in_any_release(name))]
            if lacking and path in self._files:
                survey.add_problem(f"{path} lacks {some(lacking)}.")

    def _chunk(self, vpp: int) -> str:
        """What comes before the names of a virtual stage's weights, in a file's entries."""
        chunk = f"model{vpp}" if self._saved.vpp > 1 else "model"
        return f"{chunk}/{self._prefix}"

    def _path(self, seat: Seat, pp: int) -> str:
        folder = f"mp_rank_{seat.tp:02d}"
        if self._saved.pp > 1:
            folder += f"_{pp:03d}"
        if self._saved.ep > 1:
            folder += f"_{seat.ep:03d}"
        return f"{folder}/model_optim_rng.pt"

    def _open(self, path: str) -> dict[str, Blob | None]:
        """A file's entries by 'chunk/name'. What is not a tensor is None, and a missing file has no entries."""
        if path not in self._opened:
            self._opened[path] = self._read_entries(path) if path in self._files else {}
        return self._opened[path]

    def _read_entries(self, path: str) -> dict[str, Blob | None]:
        archive = torchzip.read_archive(self._side.store, path, self._files[path])
        entries = {}
        for chunk, state in unpickle.fields(archive.value).items():
            if re.fullmatch(r"model\d*", str(chunk)):
                for name, value in unpickle.fields(state).items():
                    entries[f"{chunk}/{name}"] = archive.blob(value) if isinstance(value, unpickle.Tensor) else None
        if any(name.endswith("/language_model") for name in entries):
            raise InputError(
                f"{self._side.store.name(path)} holds a model from before megatron-core, which megatron-core "
                "cannot run. Convert it, and check the result against the Hugging Face original."
            )
        return entries


def _unequal(one: StoredCopy, other: StoredCopy) -> str:
    return f"{one.label!r} and {other.label!r} are copies of one weight, but they differ."


def _this_seat() -> Seat:
    return Seat(
        mpu.get_tensor_model_parallel_rank(),
        mpu.get_expert_model_parallel_rank(),
        mpu.get_expert_tensor_parallel_rank(),
    )


def _seats_to_read(saved: Layout, running: Layout) -> list[Seat]:
    """The first TP ranks, for the dense weights, and those that saved this rank's experts. Others read the rest."""
    ep = mpu.get_expert_model_parallel_rank()
    saved_eps = range(ep * saved.ep // running.ep, math.ceil((ep + 1) * saved.ep / running.ep))
    seats = [Seat(rank % saved.tp, rank // saved.etp % saved.ep, rank % saved.etp) for rank in range(saved.stage_ranks)]
    return [seat for rank, seat in enumerate(seats) if rank < saved.tp or seat.ep in saved_eps]
