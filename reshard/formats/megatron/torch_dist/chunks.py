"""Turn the chunks of a torch_dist key into pieces, under any of the three key schemes."""

import functools
import itertools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

from reshard.checkpoint.inventory import Inventory
from reshard.containers import dcp
from reshard.containers.blob import Blob
from reshard.errors import InputError
from reshard.formats.megatron.keys import layer_key
from reshard.formats.megatron.params import EMBEDDING, EXPERTS, OUTPUT, Param, Params, Site, by_key, by_name, vocabulary
from reshard.formats.megatron.torch_dist.weight_shards import WeightShards
from reshard.model import matrix
from reshard.pieces import Box, Piece, prefixed

_EXPERT = re.compile(r"mlp\.experts\.experts\.(?:(?P<number>\d{1,6})\.)?(?P<name>.+)")


class Placement(NamedTuple):
    param: Param
    prefix: str  # of its logical tensors, with a {} for each stacked axis
    axes: tuple[int, ...] = ()
    layers: tuple[int, ...] = ()  # those of the first axis, if it stacks the decoder's
    is_expert: bool = False


class Mapper:
    """Puts the pieces of each key's chunks in an inventory."""

    def __init__(self, params: Params, inventory: Inventory, weight_shards: WeightShards) -> None:
        self._params = params
        self._inventory = inventory
        self._weight_shards = weight_shards
        self.has_dropped_rows = False  # any that padded a weight's shards
        self._final = by_name(params.first + params.final)
        self._expert = functools.cache(lambda module: by_key(by_name(module.expert)))

    def add(
        self, key: str, tensor: dcp.Chunked, derive: Callable[[Param], Param | None] | None = None, label: str = ""
    ) -> bool:
        """False if the model has no such parameter. `derive` is for a tensor, named `label`, that goes with one."""
        placement = self.placement(key, tensor)
        if placement is None:
            return False
        param = derive(placement.param) if derive else placement.param
        if param is None:
            return False
        self.add_chunks(label or key, tensor, placement._replace(param=param))
        return True

    def add_chunks(self, key: str, tensor: dcp.Chunked, placement: Placement, zero_padding: bool = False) -> None:
        param, prefix, axes, layers, is_expert = placement
        shape = param.shape
        padding = None
        if len(tensor.shape) == len(axes) + 2:
            padding = self._weight_shards.padding(param, tensor.shape[-2], is_expert)
        if padding:
            self.has_dropped_rows = True
            shape = (tensor.shape[-2], *param.columns)
        self._inventory.check_shape(key, tensor.shape, axes + shape)
        if not param.takes(tensor.dtype):
            raise InputError(f"{key!r} in {self._inventory.where} is {tensor.dtype}. Save it in a plain float type.")
        depth = len(axes)
        geometries: dict[object, list[Piece]] = {}  # the same in every layer and expert

        @functools.cache
        def named(position: tuple[int, ...]) -> str:
            if layers:
                position = (layers[position[0]], *position[1:])
            return prefix.format(*position)

        for offsets, blob in tensor.chunks:
            alike = (offsets[depth:], blob.shape)
            geometry = geometries.get(alike)
            if geometry is None:
                top = offsets[depth] if shape else 0
                left = offsets[depth + 1] if len(shape) > 1 else 0
                rows, columns = matrix(blob.shape[depth:])
                real = padding.real_rows(top, rows) if padding else range(top, top + rows)
                if not real:
                    continue
                geometry = param.geometry([Box(real.start, real.stop, left, left + columns)])
                if math.prod(blob.shape[:depth]) > 1:  # the chunk holds several layers or experts
                    positions = itertools.product(
                        *(range(offsets[i], offsets[i] + blob.shape[i]) for i in range(depth))
                    )
                    for number, position in enumerate(positions):
                        self._add(key, blob, prefixed(named(position), geometry, number * rows * columns), zero_padding)
                    continue
                geometries[alike] = geometry
            self._add(key, blob, prefixed(named(offsets[:depth]), geometry), zero_padding)

    def _add(self, key: str, blob: Blob, pieces: list[Piece], zero_padding: bool) -> None:
        self._inventory.add(key, blob, pieces)
        if zero_padding:
            self._inventory.expect_zeros(key, blob, pieces)

    def placement(self, key: str, tensor: dcp.Chunked) -> Placement | None:
        """What a key holds. None if the model has no such parameter."""
        arch = self._params.arch
        if not arch.layers:
            return None
        if key in (EMBEDDING, OUTPUT) and tensor.shape:
            is_a_table = key == EMBEDDING or not arch.labels
            rows = self._weight_shards.vocabulary_rows(tensor.shape[0]) if is_a_table else 0
            return Placement(vocabulary(key, arch, max(rows, arch.vocab), held=None), "")
        if key in self._final:
            return Placement(self._final[key], "")
        parsed = layer_key(key)
        if parsed is None:
            return None
        if parsed.number is not None:
            site = parsed.site(self._params)
            return self._in_layer(parsed.rest, site, site.logical, ()) if site else None
        if parsed.mtp or not self._params.stackable:
            return None
        return self._stacked(parsed.rest)

    def _stacked(self, rest: str) -> Placement | None:
        """A key whose first axis is of the layers that have it."""
        sites = self._params.holders.get(EXPERTS if _EXPERT.match(rest) else rest)
        if not sites:
            return None
        placement = self._in_layer(rest, sites[0], "layers.{}.", (len(sites),))
        if placement is None:
            return None
        return placement._replace(layers=tuple(site.layer for site in sites))

    def _in_layer(self, rest: str, site: Site, prefix: str, axes: tuple[int, ...]) -> Placement | None:
        module = site.module
        expert = _EXPERT.fullmatch(rest, len(module.inner)) if rest.startswith(module.inner) else None
        if not expert:
            param = module.keyed.get(rest)
            return Placement(param, prefix, axes) if param else None
        experts = self._params.arch.experts
        number = int(expert["number"] or 0)
        param = self._expert(module).get(expert["name"])
        if param is None or number >= experts:
            return None
        if expert["number"]:
            return Placement(param, f"{prefix}experts.{number}.", axes, is_expert=True)
        return Placement(param, prefix + "experts.{}.", (*axes, experts), is_expert=True)
