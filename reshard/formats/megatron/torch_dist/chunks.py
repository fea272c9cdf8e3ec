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
from reshard.model import matrix
from reshard.pieces import Box, Piece, prefixed

_EXPERT = re.compile(r"mlp\.experts\.experts\.(?:(\d{1,6})\.)?(.+)")


class Placement(NamedTuple):
    param: Param
    prefix: str  # of its logical tensors, with a {} for each stacked axis
    axes: tuple[int, ...] = ()
    layers: tuple[int, ...] = ()  # those of the first axis, if it stacks the decoder's


class Mapper:
    def __init__(self, params: Params, inventory: Inventory) -> None:
        self._params = params
        self._inventory = inventory
        self._final = by_name(params.first + params.final)
        self._expert = functools.cache(lambda held: by_key(by_name(held.expert)))

    def add(
        self, key: str, tensor: dcp.Chunked, derive: Callable[[Param], Param | None] | None = None, label: str = ""
    ) -> bool:
        """False if the model has no such parameter. `derive` is for a tensor, named `label`, that goes with one."""
        placement = self.placement(key, tensor)
        param = placement and (derive(placement.param) if derive else placement.param)
        if placement and param:
            self.add_chunks(label or key, tensor, placement._replace(param=param))
        return param is not None

    def add_chunks(self, key: str, tensor: dcp.Chunked, placement: Placement, zero_padding: bool = False) -> None:
        param, prefix, axes, layers = placement
        shape = param.shape
        self._inventory.check_shape(key, tensor.shape, axes + shape)
        if not param.takes(tensor.dtype):
            raise InputError(f"{key!r} in {self._inventory.where} is {tensor.dtype}. Save it in a plain float type.")
        depth = len(axes)
        geometries: dict[object, list[Piece]] = {}  # the same in every layer and expert

        @functools.cache
        def named(position: tuple[int, ...]) -> str:
            return prefix.format(*((layers[position[0]], *position[1:]) if layers else position))

        for offsets, blob in tensor.chunks:
            if (geometry := geometries.get(alike := (offsets[depth:], blob[4]))) is None:
                top = offsets[depth]
                left = offsets[depth + 1] if len(shape) > 1 else 0
                rows, columns = matrix(blob.shape[depth:])
                geometry = param.geometry([Box(top, top + rows, left, left + columns)])
                if math.prod(blob.shape[:depth]) > 1:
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
        arch = self._params.arch
        if not arch.layers:
            return None
        if key in (EMBEDDING, OUTPUT) and tensor.shape:
            return Placement(vocabulary(key, arch, max(tensor.shape[0], arch.vocab)), "")
        if key in self._final:
            return Placement(self._final[key], "")
        parsed = layer_key(key)
        if parsed is None:
            return None
        if parsed.number is not None:
            site = parsed.site(self._params)
            return site and self._in_layer(parsed.rest, site, site.logical, ())
        stacked = self._params.stackable and not parsed.mtp
        if not (sites := stacked and self._params.holders.get(EXPERTS if _EXPERT.match(parsed.rest) else parsed.rest)):
            return None
        placement = self._in_layer(parsed.rest, sites[0], "layers.{}.", (len(sites),))
        return placement and placement._replace(layers=tuple(site.layer for site in sites))

    def _in_layer(self, rest: str, site: Site, prefix: str, axes: tuple[int, ...]) -> Placement | None:
        held = site.module
        experts = self._params.arch.experts
        if not (expert := rest.startswith(held.inner) and _EXPERT.fullmatch(rest, len(held.inner))):
            param = held.keyed.get(rest)
        elif int(expert[1] or 0) >= experts:
            return None
        else:
            param = self._expert(held).get(expert[2])
            prefix += f"experts.{int(expert[1])}." if expert[1] else "experts.{}."
            axes += () if expert[1] else (experts,)
        return Placement(param, prefix, axes) if param else None
