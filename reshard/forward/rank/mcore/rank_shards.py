"""Which mp_rank files hold the shards of each weight that a rank wants, and under which names."""

import math
import re
from typing import NamedTuple

from megatron.core import parallel_state as mpu

from reshard.containers.blob import Blob
from reshard.forward import configs
from reshard.forward.arguments import PATTERN, UNTIED, table_rows
from reshard.forward.modules.axes import FINAL_NORM, HEAD, TABLE
from reshard.forward.rank.mcore import hybrid
from reshard.forward.rank.mcore.model import placement
from reshard.forward.rank.mcore.rank_files import MpRankFiles, Seat
from reshard.forward.rank.mcore.source import WantedWeight, spellings
from reshard.forward.records import RankSurvey
from reshard.forward.request import Side
from reshard.layout import Layout, expand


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


class ShardFinder:
    """Searches a side's files for one rank of the running layout."""

    def __init__(self, side: Side, layout: Layout, files: MpRankFiles) -> None:
        self._args = side.megatron_args
        self._saved = side.layout
        self._layout = layout
        self._files = files
        self._places = {} if configs.is_tower(side.config) else placement(side)
        self._prefix = configs.language_prefix(side.config)
        self.as_saved = layout == self._saved and not self._moves_layers()  # the rank then needs only its own file
        self.seats = [_this_seat()] if self.as_saved else _seats_to_read(self._saved, layout)

    def shards(self, weight: WantedWeight, survey: RankSurvey) -> list[list[StoredCopy]]:
        """Every copy of each of a weight's shards. One that is missing or misshapen goes into the survey."""
        copies: dict[int, list[StoredCopy]] = {}
        shapes = self.stored_shapes(weight)
        lookups = self._lookups(weight)
        if weight.name == TABLE and survey.shape.mtp_layers:
            lookups += self._mtp_copies()
        for shard, path, names, is_read in lookups:
            copy = self._find(path, names, weight)
            if copy is None:
                survey.add_problem(self._files.lack(path, repr(names[0])), weight.layer, weight.expert)
                continue
            copies.setdefault(shard, []).append(copy._replace(is_read=is_read))
            if copy.shape not in shapes:
                fault = f"{copy.label!r} has the shape {list(copy.shape)}, not {list(shapes[0])}."
                survey.add_problem(fault, weight.layer, weight.expert)
        return [copies[shard] for shard in sorted(copies)]

    def stored_shapes(self, weight: WantedWeight) -> list[tuple[int, ...]]:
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

    def outer_stage(self, name: str) -> int:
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

    def chunk(self, vpp: int) -> str:
        """What comes before the names of a virtual stage's language model, in a file's entries."""
        return self._files.chunk(vpp) + self._prefix

    def _moves_layers(self) -> bool:
        """Whether the check runs some layer of a hybrid model on another stage than the one that saved it."""
        if not self._args.get(PATTERN):
            return False
        return hybrid.counts(self._args, self._saved) != hybrid.run_counts(self._args, self._saved)

    def _lookups(self, weight: WantedWeight) -> list[_ShardLookup]:
        """Where to look for each shard of a weight, and for each copy of that."""
        path = weight.path
        if weight.position is None:
            vpp, pp = divmod(self.outer_stage(weight.name), self._saved.pp)
        else:
            pp, vpp, number = self._places[weight.position]
            path = re.sub(r"\d+", str(number), path, count=1)
        prefix = self.chunk(vpp) + path
        if weight.expert is None:
            names = spellings(prefix + weight.leaf)
            return self._dense_lookups(pp, names) + self._tied_copies(weight)
        ep, index = divmod(weight.expert, self._args["num_experts"] // self._saved.ep)
        names = spellings(f"{prefix}local_experts.{index}.{weight.leaf}") + spellings(f"{prefix}{weight.leaf}{index}")
        return [_ShardLookup(seat.etp, self._files.path(seat, pp), names) for seat in self.seats if seat.ep == ep]

    def _tied_copies(self, weight: WantedWeight) -> list[_ShardLookup]:
        """With tied embeddings, a saved pipeline has a second copy, which a run without a pipeline must still see."""
        if weight.name != TABLE or self._args[UNTIED] or self._layout.pp > 1 or self._saved.pp == 1:
            return []
        names = [self.chunk(self._saved.vpp - 1) + name for name in (HEAD, TABLE)]
        return self._dense_lookups(self._saved.pp - 1, names)

    def _mtp_copies(self) -> list[_ShardLookup]:
        """The MTP layers of a later stage look their tokens up in a copy of the embedding."""
        stage = self.outer_stage("mtp.")
        vpp, pp = divmod(stage, self._saved.pp)
        return self._dense_lookups(pp, [self.chunk(vpp) + TABLE]) if stage else []

    def _dense_lookups(self, pp: int, names: list[str]) -> list[_ShardLookup]:
        """Every file of a stage has a shard of a dense weight. Those of the first TP ranks make it whole."""
        return [
            _ShardLookup(seat.tp, self._files.path(seat, pp), names, is_read=number < self._saved.tp)
            for number, seat in enumerate(self.seats)
        ]

    def _find(self, path: str, names: list[str], weight: WantedWeight) -> StoredCopy | None:
        entries = self._files.entries(path)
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
        entries = self._files.entries(path)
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
