"""Turn the chunks of a torch_dist key into pieces, under any of the three key schemes."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from reshard.containers import dcp
from reshard.dtypes import PLAIN_FLOATS
from reshard.errors import InputError
from reshard.formats.megatron.keys import LayerKey, layer_key
from reshard.formats.megatron.params import EMBEDDING, FINAL_NORM, OUTPUT, Param, Params, by_key, by_name, vocabulary
from reshard.formats.stored import Inventory
from reshard.model import matrix
from reshard.pieces import Box

_EXPERT = re.compile(r"mlp\.experts\.experts\.(?:(\d{1,6})\.)?(.+)")


class Placement(NamedTuple):
    param: Param
    prefix: str  # of its logical tensors, with a {} for each stacked axis
    axes: tuple[int, ...] = ()


class Mapper:
    def __init__(self, params: Params, inventory: Inventory) -> None:
        self._params, self._inventory = params, inventory
        self._mtp, self._expert = by_name(params.mtp), by_key(by_name(params.expert))

    def add(
        self, key: str, tensor: dcp.Chunked, derive: Callable[[Param], Param | None] | None = None, label: str = ""
    ) -> bool:
        """False if the model has no such parameter. `derive` is for a tensor, named `label`, that goes with one."""
        placement = self._placement(key, tensor)
        param = placement and (derive(placement.param) if derive else placement.param)
        if placement and param:
            self.add_chunks(label or key, tensor, placement._replace(param=param))
        return param is not None

    def add_chunks(self, key: str, tensor: dcp.Chunked, placement: Placement, zero_padding: bool = False) -> None:
        param, prefix, axes = placement
        shape = param.shape
        self._inventory.check_shape(key, tensor.shape, axes + shape)
        if tensor.dtype not in PLAIN_FLOATS:
            raise InputError(f"{key!r} in {self._inventory.where} is {tensor.dtype}. Save it in a plain float type.")
        depth = len(axes)
        for offsets, blob in tensor.chunks:
            top, left = offsets[depth], offsets[depth + 1] if len(shape) > 1 else 0
            rows, columns = matrix(blob.shape[depth:])
            window = [Box(top, top + rows, left, left + columns)]
            positions = itertools.product(*(range(offsets[i], offsets[i] + blob.shape[i]) for i in range(depth)))
            for number, position in enumerate(positions):
                pieces = param.pieces(prefix.format(*position), window, number * rows * columns)
                self._inventory.add(key, blob, pieces)
                if zero_padding:
                    self._inventory.expect_zeros(key, blob, pieces)

    def _placement(self, key: str, tensor: dcp.Chunked) -> Placement | None:
        arch = self._params.arch
        if not arch.layers:
            return None
        if key in (EMBEDDING, OUTPUT) and tensor.shape:
            return Placement(vocabulary(key, arch, max(tensor.shape[0], arch.vocab)), "")
        if key == FINAL_NORM:
            return Placement(self._params.final_norm, "")
        parsed = layer_key(key)
        if parsed is None:
            return None
        if parsed.number is None:
            alike = not parsed.mtp and self._params.stackable
            return self._in_layer(parsed, 0, "layers.{}.", (arch.layers,)) if alike else None
        if parsed.number >= (arch.mtp_layers if parsed.mtp else arch.layers):
            return None
        layer = parsed.number + arch.layers * parsed.mtp
        return self._in_layer(parsed, layer, f"layers.{layer}.", ())

    def _in_layer(self, parsed: LayerKey, layer: int, prefix: str, axes: tuple[int, ...]) -> Placement | None:
        arch = self._params.arch
        held = self._params.layers[layer]
        if not (expert := _EXPERT.fullmatch(parsed.rest)):
            param = (self._mtp if parsed.mtp and not parsed.inner else held.keyed).get(parsed.rest)
        elif not held.expert or int(expert[1] or 0) >= arch.experts:
            return None
        else:
            param = self._expert.get(expert[2])
            prefix += f"experts.{int(expert[1])}." if expert[1] else "experts.{}."
            axes += () if expert[1] else (arch.experts,)
        return Placement(param, prefix, axes) if param else None
