"""Turn the chunks of a torch_dist key into pieces, under any of the three key schemes."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from reshard.containers import dcp
from reshard.dtypes import PLAIN_FLOATS
from reshard.errors import InputError
from reshard.formats.megatron.keys import LayerKey, Lookup, layer_key
from reshard.formats.megatron.params import EMBEDDING, FINAL_NORM, OUTPUT, Param, Params, vocabulary
from reshard.formats.stored import Inventory
from reshard.model import matrix
from reshard.pieces import Box

_EXPERT = re.compile(r"mlp\.experts\.experts\.(?:(\d{1,6})\.)?(.+)")


class Meaning(NamedTuple):
    param: Param
    prefix: str  # of its logical tensors, with a {} for each stacked axis
    axes: tuple[int, ...] = ()
    half: int | None = None  # singleton shards keep gate and up apart


class Mapper:
    def __init__(self, params: Params, inventory: Inventory) -> None:
        self._params, self._lookup, self._inventory = params, Lookup(params), inventory

    def add(
        self, key: str, tensor: dcp.Chunked, derive: Callable[[Param], Param | None] | None = None, label: str = ""
    ) -> bool:
        """False if the model has no such parameter. `derive` is for a tensor, named `label`, that goes with one."""
        meaning = self._meaning(key, tensor)
        param = meaning and (derive(meaning.param) if derive else meaning.param)
        if meaning and param:
            self.add_chunks(label or key, tensor, meaning._replace(param=param))
        return param is not None

    def add_chunks(self, key: str, tensor: dcp.Chunked, meaning: Meaning, zero_padding: bool = False) -> None:
        param, prefix, axes, half = meaning
        shape = param.shape if half is None else (param.shape[0] // 2, *param.shape[1:])
        self._inventory.check_shape(key, tensor.shape, axes + shape)
        if tensor.dtype not in PLAIN_FLOATS:
            raise InputError(f"{key!r} in {self._inventory.where} is {tensor.dtype}. Save it in a plain float type.")
        depth, shift = len(axes), shape[0] * (half or 0)
        for offsets, blob in tensor.chunks:
            top, left = shift + offsets[depth], offsets[depth + 1] if len(shape) > 1 else 0
            rows, columns = matrix(blob.shape[depth:])
            window = [Box(top, top + rows, left, left + columns)]
            positions = itertools.product(*(range(offsets[i], offsets[i] + blob.shape[i]) for i in range(depth)))
            for number, position in enumerate(positions):
                pieces = param.pieces(prefix.format(*position), window, number * rows * columns)
                self._inventory.add(key, blob, pieces)
                if zero_padding:
                    self._inventory.expect_zeros(key, blob, pieces)

    def _meaning(self, key: str, tensor: dcp.Chunked) -> Meaning | None:
        arch = self._params.arch
        if not arch.layers:
            return None
        if key in (EMBEDDING, OUTPUT) and tensor.shape:
            return Meaning(vocabulary(key, arch, max(tensor.shape[0], arch.vocab)), "")
        if key == FINAL_NORM:
            return Meaning(self._params.final_norm, "")
        parsed = layer_key(key)
        if parsed is None:
            return None
        if parsed.number is None:
            alike = not parsed.mtp and len(arch.moe_layers) in (0, arch.layers)
            return self._in_layer(parsed, 0, "layers.{}.", (arch.layers,)) if alike else None
        if parsed.number >= (arch.mtp_layers if parsed.mtp else arch.layers):
            return None
        layer = parsed.number + arch.layers * parsed.mtp
        return self._in_layer(parsed, layer, f"layers.{layer}.", ())

    def _in_layer(self, parsed: LayerKey, layer: int, prefix: str, axes: tuple[int, ...]) -> Meaning | None:
        arch = self._params.arch
        half = {"_w": 0, "_v": 1}.get(parsed.rest[-2:])
        rest = parsed.rest if half is None else parsed.rest[:-2]
        expert = _EXPERT.fullmatch(rest)
        if not expert:
            param = self._lookup.find(parsed._replace(rest=rest), layer)
        elif not arch.is_moe(layer) or int(expert[1] or 0) >= arch.experts:
            return None
        else:
            param = self._lookup.expert.get(expert[2])
            prefix += f"experts.{int(expert[1])}." if expert[1] else "experts.{}."
            axes += () if expert[1] else (arch.experts,)
        return Meaning(param, prefix, axes, half) if param and (half is None or param.gated) else None
