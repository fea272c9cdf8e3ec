"""A torch_dist checkpoint. Megatron's own sharded state dict says which box of which key each weight is."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensorFactory

from reshard.containers import dcp
from reshard.containers.megatron_state import is_training_state
from reshard.errors import InputError, some
from reshard.forward import configs
from reshard.forward.chunks import leading_places
from reshard.forward.modules import HEAD
from reshard.forward.rank.mcore import loader
from reshard.forward.rank.mcore.source import Complain, Source, WantedWeight, spellings
from reshard.forward.rank.tensors import Tensor, are_equal, list_files, precision_of, read_box
from reshard.forward.records import RankSurvey
from reshard.forward.request import Side


class DistSource(Source):
    def __init__(self, side: Side) -> None:
        self._side = side
        self._store = side.store
        self._prefix = configs.language_prefix(side.config)
        files = list_files(side.store)
        if dcp.INDEX not in files:
            raise InputError(f"{side.store.name(dcp.INDEX)} is missing. Copy the whole checkpoint.")
        index = dcp.read_index(side.store, files)
        self._files = files
        self._objects = set(index.objects)
        self._tensors = {key: tensor for key, tensor in index.tensors.items() if not is_training_state(key)}
        if self._tensors and all(key.startswith("module.") for key in self._tensors):  # as NeMo 2 asks for them
            self._prefix = f"module.{self._prefix}"
        # By a key and the number of its stacked axes, and then by a layer and an expert, the chunks that touch those.
        self._stacked: dict[tuple[str, int], dict[tuple[int, ...], list[dcp.Chunk]]] = {}
        self._requests: list[dict[str, Any]] = []
        self.precision = precision_of((tensor.dtype, tensor.shape) for tensor in self._tensors.values())

    def suits_engine(self) -> bool:
        return any(re.match(rf"{self._prefix}decoder\.final_\w*norm\._extra_state", key) for key in self._objects)

    def survey(self, chunks: list[Any], wanted: list[WantedWeight], survey: RankSurvey) -> None:
        self._requests = [self._request(chunk) for chunk in chunks]
        survey.unclaimed = set(self._tensors)
        if configs.has_idle_tower(self._side.config):
            survey.unclaimed = {key for key in self._tensors if key.startswith(self._prefix)}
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
        if renamed:
            survey.spec += ", with norm names from the other spec"

    def fill(self, weight: WantedWeight, out: Tensor, complain: Complain) -> None:
        for shard in self._shards(weight, out):
            key, *aliases = self._keys(shard.key)
            self._read(key, shard, shard.data, complain)
            for alias in aliases:  # a job with the other layer spec would load this one
                other = torch.empty_like(shard.data)
                self._read(alias, shard, other, complain)
                if not are_equal(other, shard.data):
                    complain(f"{key!r} and {alias!r} are one norm under the two layer specs, but they differ.")

    def load(self, chunks: list[Any]) -> bool:
        requests = [self._request(chunk) for chunk in chunks]
        for request in requests:
            for value in request.values():
                if keys := self._keys(value.key):
                    value.key = keys[0]
        loader.load(self._store, self._files, chunks, requests)
        return True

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
                if isinstance(value, ShardedObject) and value.unique_key not in self._objects:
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

    def _read(self, key: str, shard: Any, out: Tensor, complain: Complain) -> None:
        """Fill `out` with a shard's box of a key, from the chunks that overlap it."""
        corner = shard.global_offset
        if shard.allow_shape_mismatch:
            rows = max(0, self._tensors[key].shape[0] - corner[0])
            out[rows:].zero_()
            out = out[:rows]
        out = out[(None,) * shard.prepend_axis_num]
        out.fill_(torch.nan)
        covered = 0
        for offsets, blob in self._chunks(key, corner[: shard.prepend_axis_num]):
            part = out
            start = []
            for axis, (box_start, chunk_start, size) in enumerate(zip(corner, offsets, blob.shape, strict=True)):
                low = max(box_start, chunk_start)
                high = min(box_start + out.shape[axis], chunk_start + size)
                part = part.narrow(axis, low - box_start, high - low) if low < high else part.narrow(axis, 0, 0)
                start.append(low - chunk_start)
            read_box(self._store, blob, start, part)
            covered += part.numel()
        if covered != out.numel():
            complain(f"The chunks of {key!r} give {covered} of the {out.numel()} elements from {list(corner)}.")

    def _chunks(self, key: str, lead: Sequence[int]) -> list[dcp.Chunk]:
        """The chunks that touch this layer and expert. A stacked key can have a hundred thousand."""
        axes = len(lead)
        if (key, axes) not in self._stacked:
            by_place: dict[tuple[int, ...], list[dcp.Chunk]] = {}
            for chunk in self._tensors[key].chunks:
                for place in leading_places(chunk, axes):
                    by_place.setdefault(place, []).append(chunk)
            self._stacked[key, axes] = by_place
        return self._stacked[key, axes].get(tuple(lead), [])
