"""A rank's weights from Megatron's mp_rank files.

At the saved layout each rank reads the one file that Megatron would open for it. At any other, a weight is put
together from the files that hold it, and cut again. The TP ranks' copies of a weight are compared. Those of other
EP ranks are left to the bytes check, since each holds all the dense weights.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state as mpu

from reshard.errors import some
from reshard.forward import configs
from reshard.forward.modules.axes import TABLE
from reshard.forward.rank.ahead import Extent, extents_of
from reshard.forward.rank.mcore.rank_files import MpRankFiles, Seat
from reshard.forward.rank.mcore.rank_shards import ShardFinder, StoredCopy
from reshard.forward.rank.mcore.source import Complain, Source, WantedWeight, in_any_release
from reshard.forward.rank.tensors import Tensor, are_equal, box_extents, precision_of, read_box, read_whole
from reshard.forward.records import RankSurvey
from reshard.forward.request import Side
from reshard.layout import Layout


class RankSource(Source):
    def __init__(self, side: Side, layout: Layout, beside: Source | None = None) -> None:
        """`beside` is the source of another part of the model, which has opened some of the files."""
        self._side = side
        self._args = side.megatron_args
        self._saved = side.layout
        self._layout = layout
        self._prefix = configs.language_prefix(side.config)
        self._files: MpRankFiles = MpRankFiles(side, beside._files if isinstance(beside, RankSource) else None)
        self._finder = ShardFinder(side, layout, self._files)
        self._as_saved = self._finder.as_saved
        self._shards: dict[str, list[list[StoredCopy]]] = {}  # by weight: its shards in order, each with its copies
        if not self._as_saved:
            stages = range(self._saved.pp)
            self._files.open_all({self._files.path(seat, pp) for seat in self._finder.seats for pp in stages})
        self._first = self._files.entries(self._files.path(Seat(0, 0, 0), 0))
        self.precision = precision_of((blob.dtype, blob.shape) for blob in self._first.values() if blob)

    def suits_engine(self) -> bool:
        return any(name.endswith("layer_norm_weight") and "/vision_" not in name for name in self._first)

    def survey(self, chunks: list[Any], wanted: list[WantedWeight], survey: RankSurvey) -> None:
        renamed = False
        for weight in wanted:
            shards = self._finder.shards(weight, survey)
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

    def _needed_labels(self, runs_mtp: bool) -> set[str]:
        """The tensors of the files opened so far that some rank must ask for."""
        labels = self._files.labels()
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
        return bool(weight.sharding.duplicated_rows) and copy.shape == self._finder.stored_shapes(weight)[-1]

    def _check_extra_state(self, chunks: list[Any], survey: RankSurvey) -> None:
        for index, chunk in enumerate(chunks):
            if index < self._saved.vpp:
                vpp = index
                pp = mpu.get_pipeline_model_parallel_rank()
            else:  # the MTP layers follow the chunks
                vpp, pp = divmod(self._finder.outer_stage("mtp."), self._saved.pp)
            path = self._files.path(self._finder.seats[0], pp)
            entries = self._files.entries(path)
            names = [self._finder.chunk(vpp) + name for name in chunk.state_dict() if name.endswith("_extra_state")]
            lacking = [name for name in names if entries.keys().isdisjoint(in_any_release(name))]
            if lacking and path in self._files:
                survey.add_problem(self._files.lack(path, some(lacking)))


def _unequal(one: StoredCopy, other: StoredCopy) -> str:
    return f"{one.label!r} and {other.label!r} are copies of one weight, but they differ."
