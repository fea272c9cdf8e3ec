"""Find the optimizer state of a torch_dist checkpoint. Nothing of it is fetched until it is asked for."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import (
    Optimizer,
    State,
    algorithm_of,
    require_algorithms,
    roles_by_weight,
)
from reshard.checkpoint.tensors import Stored
from reshard.containers import dcp, unpickle
from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.formats.megatron import builds
from reshard.formats.megatron.optimizer import buckets, named
from reshard.formats.megatron.optimizer.algorithms import algorithms_of, settings_of, title_of
from reshard.formats.megatron.optimizer.built_model import BuiltModel, likeliest_spec
from reshard.formats.megatron.optimizer.masters import with_true_masters
from reshard.formats.megatron.optimizer.roles import (
    DP_RESHARDABLE,
    FULLY_RESHARDABLE,
    NOT_DISTRIBUTED,
    require_known_tower,
    trained_by,
)
from reshard.formats.megatron.optimizer.shares import StateGatherer
from reshard.formats.megatron.optimizer.state_dict import (
    LINK_KIND,
    Pickled,
    chain,
    for_experts,
    groups_of,
    has_groups,
    is_for_matrices,
    read_training,
)
from reshard.formats.megatron.params import Params
from reshard.formats.megatron.torch_dist.weight_shards import WeightShards
from reshard.model import Arch


def find(checkpoint: Checkpoint, state: dcp.Index, common: Pickled | None, saved_arch: Arch) -> Optimizer | None:
    """`state` is the optimizer's part of the index. `saved_arch` has the MTP layers, even if they are being dropped."""
    if not state.tensors and not state.objects:
        return None
    entries = chain(common.value.get("optimizer")) if common else []
    kind = _kind(state, entries)
    saved = _DistState(checkpoint, kind, state, common, saved_arch)
    apart = any(has_groups(entry) and for_experts(entry) for entry in entries)
    found = Optimizer(kind, _size(state), apart, saved.read, name=title_of(checkpoint.saved_run))
    return with_true_masters(checkpoint, found)


def _kind(state: dcp.Index, entries: list[Any]) -> str:
    for entry in entries:
        stated = unpickle.fields(entry).get(LINK_KIND)
        if isinstance(stated, str):
            return stated
    if any(".distributed." in key for key in [*state.tensors, *state.objects]):
        return "unknown"
    return NOT_DISTRIBUTED


def _size(state: dcp.Index) -> int:
    """The bytes of its tensors, or of its objects if it has none. A key that is an alias of another counts once."""
    distinct = {tensor.chunks[0].blob: tensor for tensor in state.tensors.values() if tensor.chunks}
    size = sum(math.prod(tensor.shape) * SIZE[tensor.dtype] for tensor in distinct.values())
    return size or sum(blob.length for blob in state.objects.values())


@dataclass(frozen=True)
class _DistState:
    checkpoint: Checkpoint
    kind: str
    index: dcp.Index
    common: Pickled | None
    saved_arch: Arch

    def read(self, weights: Mapping[str, Stored]) -> State:
        checkpoint = self.checkpoint
        common = self.common
        settings = settings_of(checkpoint.saved_run)
        algorithms = algorithms_of(settings)
        require_known_tower(checkpoint.model.arch)
        if self.kind not in (DP_RESHARDABLE, FULLY_RESHARDABLE, NOT_DISTRIBUTED) or common is None:
            raise InputError(
                f"Its kind is {self.kind}, which reshard does not read. Resume in megatron-core 0.15, the last to load "
                "the older kinds, and save with --dist-ckpt-optim-fully-reshardable."
            )
        entries = [Pickled(common.archive, entry) for entry in chain(common.value.get("optimizer"))]
        by_name = self.index.tensors
        by_rank = {}
        if self.kind == DP_RESHARDABLE:  # beside buckets, the layer-wise optimizer still saves by name
            by_name = {key: tensor for key, tensor in by_name.items() if named.KEY.fullmatch(key)}
            by_rank = buckets.read_entries(checkpoint.store, self.index)
            entries = [*(entry for entry in entries if has_groups(entry.value)), *by_rank.values()]
        shards = WeightShards(checkpoint.saved_run.args)
        tensors = named.read(by_name, builds.saved_params(checkpoint), shards, weights, checkpoint.store.url)
        require_algorithms(tensors, algorithms.every)
        if algorithms.matrices:
            self._require_current_form(tensors, entries, settings)
        training = read_training(checkpoint.store, checkpoint.files, common, entries, settings)
        state = State({}, [], training)
        if self.kind == DP_RESHARDABLE:
            others = {key: tensor for key, tensor in self.index.tensors.items() if key not in by_name}
            state = self._buckets(dcp.Index(others, self.index.objects), by_rank, weights, tensors).state(training)
            require_algorithms(state.tensors, [algorithms.rest])
        if not tensors and not state.tensors:
            raise InputError("It is of none of the weights that are kept.")
        return state._replace(tensors=tensors | state.tensors)

    def _require_current_form(self, names: Iterable[str], entries: list[Pickled], settings: Mapping[str, Any]) -> None:
        """Older releases marked no group as the second optimizer's, and had the layer-wise one hold that too."""
        algorithms = algorithms_of(settings)
        groups = (group for entry in entries for group in groups_of(entry.value))
        has_second = not all(is_for_matrices(group, settings) for group in groups)
        if has_second:
            fits = algorithms.distributed == (self.kind != NOT_DISTRIBUTED)
        else:
            fits = {algorithm_of(roles) for roles in set(roles_by_weight(names).values())} == {algorithms.matrices}
        if not fits:
            raise InputError(
                f"It is of {algorithms.title}, but its optimizers are not chained as megatron-core 0.21 chains them, "
                "which is the only form that reshard reads."
            )

    def _buckets(
        self,
        index: dcp.Index,
        entries: Mapping[tuple[int, int], Pickled],
        weights: Mapping[str, Stored],
        by_name: Iterable[str],
    ) -> StateGatherer:
        args = self.checkpoint.saved_run.args
        layout = self.checkpoint.layout
        if layout is None:
            raise InputError("Its buckets follow the layout of the job that saved them, which is not recorded.")
        params = Params(self.saved_arch, builds.saved(self.checkpoint))
        rows = args["padded_vocab_size"]
        elsewhere = roles_by_weight(by_name)
        model = BuiltModel(params, layout, rows, weights, likeliest_spec(args), trained_by(params, args), elsewhere)
        placed = buckets.place(self.checkpoint.store, index, entries, model, weights)
        trained = {piece.tensor for one in placed for piece in one.share.pieces}
        gatherer = StateGatherer({name: tensor for name, tensor in weights.items() if name in trained})
        for share, start, bucket in placed:
            gatherer.add(share, start, bucket.roles)
        return gatherer
