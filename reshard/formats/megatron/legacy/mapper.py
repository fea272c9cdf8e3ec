"""Find which pieces of the model each array of each rank file holds."""

import functools
import itertools
import re
from typing import NamedTuple

from reshard.checkpoint.inventory import MTP_DROPPED, STATE_DROPPED, Inventory
from reshard.containers.blob import Blob
from reshard.errors import InputError
from reshard.formats.megatron.keys import layer_key
from reshard.formats.megatron.legacy import precore
from reshard.formats.megatron.legacy.rank_files import SavedRank
from reshard.formats.megatron.params import (
    EMBEDDING,
    EXPERTS,
    OUTPUT,
    Param,
    Params,
    Site,
    by_name,
    vocabulary,
)
from reshard.formats.megatron.towers import tower
from reshard.layout import Layout
from reshard.model import Shape, matrix
from reshard.pieces import Piece, prefixed

_ONE_EXPERT = re.compile(
    r"mlp\.experts\.(?:local_experts\.(?P<number>\d{1,6})\.(?P<name>.+)"
    r"|(?P<grouped_name>linear_fc[12]\.(?:weight|bias))(?P<grouped_number>\d{1,6}))"
)
_ALL_EXPERTS = re.compile(r"mlp\.experts\.(?:weight(?P<matrix>[12])|(?P<name>linear_fc[12]\.(?:weight|bias)))")


class _ArrayShare(NamedTuple):
    """What an array holds of one parameter. It is the same on every EP rank, but for an expert's number."""

    geometry: list[Piece]
    prefix: str  # of its logical tensors, up to that number
    local_expert: int | None = None
    offset: int = 0  # in the array


class RankMapper:
    """Puts the pieces of each rank's arrays in an inventory. `numbers` are each chunk's layers, as its files count."""

    def __init__(
        self, params: Params, inventory: Inventory, layout: Layout, version: float, numbers: list[list[int]]
    ) -> None:
        self._params = params
        self._inventory = inventory
        self._final = by_name(params.first + params.final)
        self._expert = functools.cache(lambda module: by_name(module.expert))
        self._arch = params.arch
        self._layout = layout
        self._version = version
        self._local_experts = params.arch.experts // layout.ep
        in_model = itertools.count()
        self._layers = [{number: next(in_model) for number in in_chunk} for in_chunk in numbers]
        self._known: dict[object, list[_ArrayShare]] = {}
        self.mtp_chunk = -1  # the one that holds the MTP layers, once it has been seen

    def add_tower(self, rank: SavedRank, saved_tower: tower.Tower) -> None:
        for key, blob in rank.file.tower.items():
            known = saved_tower.find(key)
            if known and not known.axes:
                pieces = prefixed(known.prefix, self._shard(key, blob, known.param, rank))
                self._inventory.add(key, blob, pieces)
                self._inventory.expect_zeros(key, blob, pieces)
            else:
                self._inventory.unknown(key)

    def add_language(self, rank: SavedRank, keep_mtp: bool) -> None:
        for virtual, chunk in enumerate(rank.file.chunks):
            position = virtual * self._layout.pp + rank.pp
            for key, blob in chunk.items():
                is_mtp = key.startswith("mtp.")
                if is_mtp:
                    self.mtp_chunk = position
                if is_mtp and not keep_mtp:
                    self._inventory.drop(key, MTP_DROPPED)
                elif key.endswith(".inv_freq"):
                    self._inventory.drop(key, STATE_DROPPED)
                else:
                    self._add(key, blob, rank, position)

    def _add(self, key: str, blob: Blob, rank: SavedRank, position: int) -> None:
        """`position` is that of the array's chunk, in the order of the model."""
        likeness = (key, blob.shape, blob.dtype, rank.tp, rank.file.precore, position)
        shares = self._known.get(likeness)
        if shares is None:
            shares = self._shares(key, blob, rank, self._layers[position])
            self._known[likeness] = shares
        if not shares:
            self._inventory.unknown(key)
        for geometry, prefix, local_expert, offset in shares:
            if local_expert is not None:
                prefix = f"{prefix}{rank.ep * self._local_experts + local_expert}."
            self._inventory.add(key, blob, prefixed(prefix, geometry, offset))

    def _shares(self, key: str, blob: Blob, rank: SavedRank, layers: dict[int, int]) -> list[_ArrayShare]:
        """Empty if the model has no such parameter. `layers` gives the model's number for each of the chunk's."""
        arch = self._arch
        if not arch.layers:
            return []
        name = precore.core_name(key) if rank.file.precore else key
        if name in (EMBEDDING, OUTPUT):
            rows = matrix(blob.shape)[0] * self._layout.tp
            return self._dense(key, blob, vocabulary(name, arch, rows, held=None), "", rank)
        if key in self._final:
            return self._dense(key, blob, self._final[key], "", rank)
        parsed = layer_key(key)
        if not parsed or parsed.number is None or not (parsed.mtp or parsed.number in layers):
            return []
        site = parsed.site(self._params, layers.get(parsed.number))
        if not site:
            return []
        if parsed.rest.startswith(site.module.inner + EXPERTS) and parsed.rest not in site.module.named:
            return self._experts(key, parsed.rest.removeprefix(site.module.inner), blob, site, rank)
        param = site.module.named.get(parsed.rest)
        if param is None:
            return []
        if self._version < 2 and re.search(r"linear_qkv\.(weight|bias)$", key):
            param = precore.old_qkv(param, arch, self._version, self._layout.tp, self._inventory.where)
        return self._dense(key, blob, param, site.logical, rank)

    def _dense(self, key: str, blob: Blob, param: Param, prefix: str, rank: SavedRank) -> list[_ArrayShare]:
        geometry = self._shard(key, blob, param, rank)
        return [_ArrayShare(geometry, prefix)] if geometry else []

    def _shard(self, key: str, blob: Blob, param: Param, rank: SavedRank) -> list[Piece]:
        """The pieces of this rank's share of a parameter, with no prefix."""
        tp = self._layout.tp
        if blob.shape != param.shape:
            param = param.local
        self._check(key, blob, param, param.shard_shape(tp), rank)
        return param.geometry(param.windows(rank.tp, tp))

    def _check(self, key: str, blob: Blob, param: Param, shape: Shape, rank: SavedRank) -> None:
        if not param.takes(blob.dtype):
            raise InputError(f"{key!r} in {self._inventory.where} is {blob.dtype}. Save it in a plain float type.")
        self._inventory.check_shape(key, blob.shape, shape, rank.file.path)

    def _experts(self, key: str, rest: str, blob: Blob, site: Site, rank: SavedRank) -> list[_ArrayShare]:
        etp = self._layout.etp
        count = self._local_experts
        one = _ONE_EXPERT.fullmatch(rest)
        every = _ALL_EXPERTS.fullmatch(rest)
        if one:
            name = one["name"] or one["grouped_name"]
            local_experts = [int(one["number"] or one["grouped_number"])]
        elif every:
            name = every["name"] or f"linear_fc{every['matrix']}.weight"
            local_experts = list(range(count))
        else:
            return []
        param = self._expert(site.module).get(name)
        if param is None or not local_experts or local_experts[-1] >= count:
            return []
        shape = param.shard_shape(etp)
        rows, columns = matrix(shape)
        transposed = bool(every and every["matrix"])
        if transposed:  # GroupedMLP declares one wide matrix, but its bytes are each expert's transpose in turn
            shape = (columns, count * rows) if name == "linear_fc1.weight" else (count * columns, rows)
        elif every:
            shape = (count, *shape)
        self._check(key, blob, param, shape, rank)
        geometry = param.geometry(param.windows(rank.tp % etp, etp), transposed)
        prefix = f"{site.logical}experts."
        return [_ArrayShare(geometry, prefix, local, i * rows * columns) for i, local in enumerate(local_experts)]
