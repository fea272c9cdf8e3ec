"""A torch_dist checkpoint. Megatron's own sharded state dict says which box of which key each weight is."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensorFactory

from reshard.containers import dcp
from reshard.containers.megatron_state import COMMON, COMMON_ITEM, is_training_state
from reshard.errors import InputError, some
from reshard.forward import configs
from reshard.forward.arguments import DROPS_STATES
from reshard.forward.modules.axes import HEAD
from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.mcore.loader import MegatronLoader, WantedBox
from reshard.forward.rank.mcore.source import Complain, Filling, Source, WantedWeight, spellings
from reshard.forward.rank.tensors import Tensor, are_equal, list_files, precision_of
from reshard.forward.records import RankSurvey
from reshard.forward.request import Side


class DistSource(Source):
    def __init__(self, side: Side, beside: Source | None = None) -> None:
        """`beside` is the source of another part of the model, which has read the index."""
        self._side = side
        self._store = side.store
        self._prefix = configs.language_prefix(side.config)
        files = list_files(side.store)
        if dcp.INDEX not in files:
            raise InputError(f"{side.store.name(dcp.INDEX)} is missing. Copy the whole checkpoint.")
        self._loader: MegatronLoader = (
            beside._loader if isinstance(beside, DistSource) else MegatronLoader(side.store, files)
        )
        self._objects = self._loader.objects
        self._has_common_state = COMMON in files or COMMON_ITEM in self._objects
        self._tensors = {key: tensor for key, tensor in self._loader.tensors.items() if not is_training_state(key)}
        if self._tensors and all(key.startswith("module.") for key in self._tensors):  # as NeMo 2 asks for them
            self._prefix = f"module.{self._prefix}"
        self._drops_states = bool(side.megatron_args.get(DROPS_STATES))
        self._requests: list[dict[str, Any]] = []
        self.precision = precision_of(self._tensors.values())

    def suits_engine(self) -> bool:
        if self._drops_states:
            return bool(self._side.megatron_args["transformer_impl"] != "local")
        return any(re.match(rf"{self._prefix}decoder\.final_\w*norm\._extra_state", key) for key in self._objects)

    def survey(self, chunks: list[Any], wanted: list[WantedWeight], survey: RankSurvey) -> None:
        self._requests = [self._request(chunk) for chunk in chunks]
        survey.unclaimed = set(self._tensors)
        idle_mtp = {key for key in self._tensors if key.startswith(f"{self._prefix}mtp.")}
        if idle_mtp and not survey.shape.mtp_layers:
            survey.unclaimed -= idle_mtp
            survey.unexercised.append(f"{len(idle_mtp)} tensors of the MTP layers")
        renamed = False
        for weight in wanted:
            for shard in self._shards(weight, weight.empty):
                keys = self._keys(shard.key)
                if not keys:
                    survey.add_problem(f"{shard.key!r} is missing.", weight.layer, weight.expert)
                elif shard.key not in keys:
                    renamed = True
                for key in keys:
                    survey.unclaimed.discard(key)
                    if fault := self._misfit(key, shard):
                        survey.add_problem(fault, weight.layer, weight.expert)
        if lacking := self._lacking_objects():
            survey.add_problem(f"Megatron asks for {some(lacking)}, which is missing.")
        if self._side.is_target and not self._has_common_state:  # the loader that runs here is given an empty one
            survey.add_problem(f"Megatron asks for {COMMON}, which is missing.")
        if renamed:
            survey.spec += ", with norm names from the other spec"

    def validate(self, wanted: list[WantedWeight]) -> str | None:
        shards = []
        for weight in wanted:
            for shard in self._shards(weight, weight.empty):
                shards += [dataclasses.replace(shard, key=key) for key in self._keys(shard.key)[:1]]
        return self._loader.refusal(shards)

    def extents(self, weight: WantedWeight) -> list[Extent]:
        empty = weight.empty if weight.rows is None else weight.empty[: len(weight.rows)]
        extents = []
        for shard in self._shards(weight, weight.empty):
            for key in self._keys(shard.key):
                extents += self._loader.extents(self._box(key, shard, weight, empty))
        return extents

    def fill(self, weight: WantedWeight, out: Tensor, complain: Complain) -> None:
        self.fill_all([Filling(weight, out, complain)])

    def fill_all(self, fillings: Sequence[Filling]) -> None:
        """One call of Megatron's loader."""
        boxes = []
        aliases = []
        for weight, out, complain in fillings:
            for shard in self._shards(weight, out if weight.rows is None else weight.empty):
                first, *others = (self._box(key, shard, weight, out) for key in self._keys(shard.key))
                # A job with the other layer spec would load one of these.
                others = [other._replace(data=torch.empty_like(other.data)) for other in others]
                aliases += [(first, other, complain) for other in others]
                for box in (first, *others):
                    boxes.append(box)
                    if fault := self._loader.prepare(box):
                        complain(fault)
        if refusal := self._loader.load(boxes):
            fillings[0].complain(refusal)
        for first, other, complain in aliases:
            if not are_equal(first.data, other.data):
                complain(f"{first.key!r} and {other.key!r} are one norm under the two layer specs, but they differ.")

    def _box(self, key: str, shard: Any, weight: WantedWeight, slab: Tensor) -> WantedBox:
        """Megatron's request as a box of the stored key; or if the weight is a slab, that part of it."""
        corner = list(shard.global_offset)
        data = shard.data
        if weight.rows is not None:
            corner[shard.prepend_axis_num] += weight.rows.start
            data = slab
        return WantedBox(key, tuple(corner), data[(None,) * shard.prepend_axis_num], shard)

    def _request(self, chunk: Any) -> dict[str, Any]:
        """What Megatron asks the checkpoint for, by each weight's name in the chunk."""
        asked = chunk.sharded_state_dict(prefix=self._prefix, metadata=self._key_scheme())
        request = {name.removeprefix(self._prefix): value for name, value in asked.items()}
        if configs.is_classifier(self._side.config):
            for name in request.keys() & {HEAD, "output_layer.bias"}:
                request[name].allow_shape_mismatch = False  # labels are not padded as a vocabulary is
        return request

    def _lacking_objects(self) -> list[str]:
        """The keys of the objects, such as _extra_state, that Megatron asks for and the checkpoint lacks."""
        lacking = []
        for request in self._requests:
            for value in request.values():
                if not isinstance(value, ShardedObject) or value.unique_key in self._objects:
                    continue
                if not (self._drops_states and value.key.endswith("_extra_state")):
                    lacking.append(value.unique_key)
        return lacking

    def _key_scheme(self) -> dict[str, Any]:
        """The options under which Megatron names its keys as this checkpoint does."""
        return {
            "singleton_local_shards": any(key.endswith("linear_fc1.weight_w") for key in self._tensors),
            "non_homogeneous_layers": any(key.startswith(f"{self._prefix}decoder.layers.0.") for key in self._tensors),
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }

    def _keys(self, key: str) -> list[str]:
        """The stored keys for one that Megatron asks for. A norm may be stored under the names of both specs."""
        return [spelling for spelling in spellings(key) if spelling in self._tensors]

    def _shards(self, weight: WantedWeight, tensor: Tensor) -> list[Any]:
        """Megatron's requests for this weight, with views of the tensor as their data."""
        request = self._requests[weight.chunk][weight.name]
        if isinstance(request, ShardedTensorFactory):
            return list(request.build_fn(request.key, tensor, request.replica_id, None))
        return [dataclasses.replace(request, data=tensor)]

    def _misfit(self, key: str, shard: Any) -> str | None:
        stored = self._tensors[key].shape
        wanted = tuple(shard.global_shape)
        if shard.allow_shape_mismatch:  # Megatron would fill absent rows of the vocabulary with zeros, and say nothing
            stored_rows = stored[0] if stored else 0
            wanted = (max(stored_rows, self._side.megatron_args["vocab_size"]), *wanted[1:])
        return None if stored == wanted else f"{key!r} has the shape {list(stored)}, not {list(wanted)}."
