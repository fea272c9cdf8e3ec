"""A Megatron rank's weights, in the loads that its steps hold."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from reshard.forward.modules.axes import HEAD, TABLE
from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.loads import WeightLoad
from reshard.forward.rank.mcore.source import Filling, Source, WantedWeight
from reshard.forward.rank.runner import LoadError, holding, place
from reshard.forward.rank.supply import Intake, Supply
from reshard.forward.rank.tensors import Tensor

BATCH_VALUES = 4 << 20  # of experts that are loaded together


class TableRows(NamedTuple):
    """How many rows of the embedding and the head are in use."""

    vocabulary: int
    compared: int  # with those beyond it that a tokenizer names


class MegatronSupply(Supply):
    def __init__(
        self, intake: Intake, source: Source, chunks: list[Any], wanted: list[WantedWeight], rows: TableRows
    ) -> None:
        super().__init__(intake)
        self._source = source
        self._chunks = chunks
        self._rows = rows
        self._by_name = {(weight.chunk, weight.name): weight for weight in wanted}
        # By layer and expert. Either is None for a weight that is in none.
        self._by_place: dict[tuple[int | None, int | None], list[WantedWeight]] = {(None, None): []}
        for weight in wanted:
            self._by_place.setdefault((weight.layer, weight.expert), []).append(weight)

    def holding(self, load: WeightLoad) -> contextlib.AbstractContextManager[None]:
        return holding(self._chunks[load.chunk], self.weights(load).items())

    def outer(self, start: str) -> WeightLoad:
        """The weights outside the layers whose names start so. There may be none."""
        return _load_of(self._outer(start))

    def ends(self) -> WeightLoad:
        return self.outer("decoder.")

    def around_mtp(self, index: int) -> WeightLoad:
        return self.outer(f"mtp.layers.{index}.")

    def dense(self, layer: int) -> WeightLoad:
        return _load_of(self._by_place[layer, None])._replace(is_shared=True)

    def experts(self, layer: int, experts: Sequence[int]) -> WeightLoad:
        return _load_of([weight for expert in experts for weight in self._by_place[layer, expert]])

    def batch_size(self, layer: int, expert: int) -> int:
        """How many experts like this one share a call of the loader."""
        return max(1, BATCH_VALUES // sum(weight.empty.numel() for weight in self._by_place[layer, expert]))

    def table_share(self) -> range:
        """This rank's rows of the embedding or the head."""
        table, *_ = self._outer(TABLE) or self._outer(HEAD)
        first = len(table.empty) * table.share()
        return range(first, first + len(table.empty))

    def embedding(self, rows: range) -> WeightLoad:
        return self._slab(self._outer(TABLE), rows)

    def head(self, rows: range) -> WeightLoad:
        weights = self._outer("output_layer.") or self._outer(TABLE)
        if weights[0].sharding.axis is None:  # a classifier's is whole on every rank
            return _load_of(weights)
        return self._slab(weights, rows)

    def load_all(self) -> None:
        """Give the chunks every weight for good, or raise LoadError."""
        loads = [_load_of(weights) for (layer, _), weights in self._by_place.items() if layer is not None]
        for weight in self._by_place[None, None]:
            rows = range(len(weight.empty)) if weight.name in (TABLE, HEAD) else None
            loads.append(_load_of([weight])._replace(rows=rows))
        self.intake.store.plan(map(self.extents, loads))
        for load in loads:
            for name, tensor in self.weights(load).items():
                place(self._chunks[load.chunk], name, tensor)
        remarks = self.intake.remarks
        if remarks.problems:
            raise LoadError(remarks.problems[0].message)
        for flag in remarks.flags:
            if flag.kind == "not finite":
                raise LoadError(f"{flag.tensor!r} holds NaN or infinity.")

    def _outer(self, start: str) -> list[WantedWeight]:
        return [weight for weight in self._by_place[None, None] if weight.name.startswith(start)]

    def _slab(self, weights: list[WantedWeight], rows: range) -> WeightLoad:
        """Rows of a whole table, as a load of this rank's share."""
        first = self.table_share().start
        return _load_of(weights)._replace(rows=range(rows.start - first, rows.stop - first))

    def _wanted_in(self, load: WeightLoad) -> list[WantedWeight]:
        return [self._by_name[load.chunk, name]._replace(rows=load.rows) for name in load.names]

    def _empties(self, load: WeightLoad) -> dict[str, Tensor]:
        if load.rows is None:
            return {weight.name: weight.empty for weight in self._wanted_in(load)}
        return {weight.name: weight.empty[: len(load.rows)] for weight in self._wanted_in(load)}

    def _extents(self, load: WeightLoad) -> Iterator[Extent]:
        for weight in self._wanted_in(load):
            yield from self._source.extents(weight)

    def _fill(self, load: WeightLoad, tensors: dict[str, Tensor]) -> None:
        fillings = []
        for weight in self._wanted_in(load):
            complain = partial(self.intake.problem, layer=weight.layer, expert=weight.expert)
            fillings.append(Filling(weight, tensors[weight.name], complain))
        self._source.fill_all(fillings)
        for weight, out, _ in fillings:
            if weight.rows is None:
                self.intake.flag(str(weight), out, weight.layer, weight.expert)
            else:
                self._flag_slab(str(weight), out, self.table_share().start + weight.rows.start)

    def _flag_slab(self, name: str, slab: Tensor, first: int) -> None:
        """Look at a table's rows from this one on. Those that pad the vocabulary are rightly zero."""
        rows = self._rows
        if slab[max(0, rows.compared - first) :].any():
            self.intake.remarks.unexercised.append(
                f"the vocabulary's rows from {rows.compared} on, which are not zero, but which no tokenizer is known "
                "to use"
            )
        used = max(0, rows.vocabulary - first)
        self.intake.flag(name, slab[:used], None, first_row=first)
        if self.intake.is_target and not slab[used:].isfinite().all():  # a job's softmax takes those rows in
            self.intake.flag(name, slab[used:], None)


def _load_of(weights: Sequence[WantedWeight]) -> WeightLoad:
    return WeightLoad(tuple(weight.name for weight in weights), weights[0].chunk if weights else 0)
