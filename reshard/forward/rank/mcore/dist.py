"""A torch_dist checkpoint. Megatron's own sharded state dict says which box of which key each weight is."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensorFactory

from reshard.containers import dcp
from reshard.errors import InputError, some
from reshard.forward import configs
from reshard.forward.modules import HEAD
from reshard.forward.rank.mcore import loader
from reshard.forward.rank.mcore.source import Complain, Source, Weight, spellings
from reshard.forward.rank.tensors import Tensor, list_files, precision_of, read_box
from reshard.forward.records import Finding, Survey
from reshard.forward.request import Side

_NOT_WEIGHTS = re.compile(r"(chained_\d+\.)?optimizer\.|rng_state|rerun_state")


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
        self._tensors = {key: tensor for key, tensor in index.tensors.items() if not _NOT_WEIGHTS.match(key)}
        if self._tensors and all(key.startswith("module.") for key in self._tensors):  # as NeMo 2 asks for them
            self._prefix = f"module.{self._prefix}"
        self._by_start: dict[tuple[str, int], dict[tuple[int, ...], list[dcp.Chunk]]] = {}
        self._requests: list[dict[str, Any]] = []
        self.precision = precision_of((tensor.dtype, tensor.shape) for tensor in self._tensors.values())

    def suits_engine(self) -> bool:
        return any(re.match(rf"{self._prefix}decoder\.final_\w*norm\._extra_state", key) for key in self._objects)

    def survey(self, chunks: list[Any], wanted: list[Weight], survey: Survey) -> None:
        self._requests = [self._request(chunk) for chunk in chunks]
        mtp = {key for key in self._tensors if key.startswith(f"{self._prefix}mtp.") and not survey.outline.mtp_layers}
        idle = configs.has_idle_tower(self._side.config)
        survey.unclaimed = {key for key in self._tensors if key.startswith(self._prefix) or not idle} - mtp
        renamed = False
        for weight in wanted:
            for shard in self._shards(weight, weight.empty):
                keys = self._keys(shard.key)
                renamed |= bool(keys) and shard.key not in keys
                survey.unclaimed -= set(keys)
                faults = [self._misfit(key, shard) for key in keys] or [f"{shard.key!r} is missing."]
                survey.problems += [Finding(weight.layer, "load", weight.expert, fault) for fault in faults if fault]
        objects = [
            value for request in self._requests for value in request.values() if isinstance(value, ShardedObject)
        ]
        if lacking := [item.unique_key for item in objects if item.unique_key not in self._objects]:
            survey.problems.append(Finding(None, "load", None, f"Megatron asks for {some(lacking)}, which is missing."))
        if renamed:
            survey.spec += ", with norm names from the other spec"
        if mtp:
            survey.unexercised.append(f"{len(mtp)} tensors of the MTP layers")

    def fill(self, weight: Weight, out: Tensor, complain: Complain) -> None:
        for shard in self._shards(weight, out):
            key, *aliases = self._keys(shard.key)
            self._read(key, shard, shard.data, complain)
            for alias in aliases:  # a job with the other layer spec would load this one
                other = torch.empty_like(shard.data)
                self._read(alias, shard, other, complain)
                if not torch.allclose(other, shard.data, 0, 0, equal_nan=True):
                    complain(f"{key!r} and {alias!r} are one norm under the two layer specs, but they differ.")

    def load(self, chunks: list[Any]) -> bool:
        requests = [self._request(chunk) for chunk in chunks]
        for request in requests:
            for value in request.values():
                value.key = (self._keys(value.key) or [value.key])[0]
        loader.load(self._store, self._files, chunks, requests)
        return True

    def _request(self, chunk: Any) -> dict[str, Any]:
        """What Megatron asks the checkpoint for, by each weight's name in the chunk."""
        asked = chunk.sharded_state_dict(prefix=self._prefix, metadata=self._key_scheme())
        request = {name.removeprefix(self._prefix): value for name, value in asked.items()}
        for name in request.keys() & {HEAD, "output_layer.bias"} if configs.is_classifier(self._side.config) else ():
            request[name].allow_shape_mismatch = False  # labels are not padded as a vocabulary is
        return request

    def _key_scheme(self) -> dict[str, Any]:
        return {
            "singleton_local_shards": any(key.endswith("linear_fc1.weight_w") for key in self._tensors),
            "non_homogeneous_layers": any(key.startswith(f"{self._prefix}decoder.layers.0.") for key in self._tensors),
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }

    def _keys(self, key: str) -> list[str]:
        return [spelling for spelling in spellings(key) if spelling in self._tensors]

    def _shards(self, weight: Weight, tensor: Tensor) -> list[Any]:
        """Megatron's requests for this weight, with views of the tensor as their data."""
        request = self._requests[weight.chunk][weight.name]
        if isinstance(request, ShardedTensorFactory):
            return list(request.build_fn(request.key, tensor, request.replica_id, None))
        return [dataclasses.replace(request, data=tensor)]

    def _misfit(self, key: str, shard: Any) -> str | None:
        stored = self._tensors[key].shape
        wanted = tuple(shard.global_shape)
        if shard.allow_shape_mismatch:  # Megatron would fill absent rows of the vocabulary with zeros, and say nothing
            wanted = (max(*stored[:1], self._side.megatron_args["vocab_size"], 0), *wanted[1:])
        return None if stored == wanted else f"{key!r} has the shape {list(stored)}, not {list(wanted)}."

    def _read(self, key: str, shard: Any, out: Tensor, complain: Complain) -> None:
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
            for axis, (ours, theirs, size) in enumerate(zip(corner, offsets, blob.shape, strict=True)):
                low = max(ours, theirs)
                high = min(ours + out.shape[axis], theirs + size)
                part = part.narrow(axis, low - ours, high - low) if low < high else part.narrow(axis, 0, 0)
                start.append(low - theirs)
            read_box(self._store, blob, start, part)
            covered += part.numel()
        if covered != out.numel():
            complain(f"The chunks of {key!r} give {covered} of the {out.numel()} elements from {list(corner)}.")

    def _chunks(self, key: str, lead: Sequence[int]) -> list[dcp.Chunk]:
        """The chunks that touch this layer and expert. A stacked key can have a hundred thousand."""
        if (key, len(lead)) not in self._by_start:
            groups = self._by_start[key, len(lead)] = {}
            for chunk in self._tensors[key].chunks:
                places: list[tuple[int, ...]] = [()]
                for start, size in list(zip(chunk.offsets, chunk.blob.shape, strict=True))[: len(lead)]:
                    places = [(*place, index) for place in places for index in range(start, start + size)]
                for place in places:
                    groups.setdefault(place, []).append(chunk)
        return self._by_start[key, len(lead)].get(tuple(lead), [])
