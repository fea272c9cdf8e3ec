"""A checkpoint's tensors with --fill-from, --layers and --vocab-size applied, by their stored names alone."""

import dataclasses
import re
from typing import NamedTuple

import torch

from reshard.forward import configs
from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.hf.names import is_tower
from reshard.forward.rank.hf.weights import WHOLE, TensorPart, Tensors, Weights
from reshard.forward.rank.loads import slabs_of
from reshard.forward.rank.tensors import Tensor, torch_dtype
from reshard.forward.records import RunSpec
from reshard.forward.request import RequestedEdits, Side

_LAYER = re.compile(r"(?P<start>(?:model\.|language_model\.|backbone\.)*layers\.)(?P<number>\d{1,6})(?P<end>\..+)")
_TABLE = re.compile(r"(^|\.)(embed_tokens|embeddings|embed|lm_head|head)\.weight$")


class _StoredAs(NamedTuple):
    """Where a tensor of the edited model is stored."""

    tensors: Tensors
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors.shapes[self.name]


class Edited:
    def __init__(self, stored: Tensors, side: Side, run: RunSpec) -> None:
        self.precision = stored.precision
        self._stored = stored
        self._means: dict[str, Tensor] = {}
        self._dtype = torch_dtype(run.merged)
        origins = {name: _StoredAs(stored, name) for name in stored.shapes}
        origins |= _filled_in(stored, side)
        self._origins: dict[str, _StoredAs] = {}
        for name, origin in origins.items():
            if new_name := _renumbered(name, side.edits.layers):
                self._origins[new_name] = origin
        self.shapes = {name: origin.shape for name, origin in self._origins.items()}
        if side.edits.resized:
            rows = configs.language(side.config)["vocab_size"]
            for name, shape in self.shapes.items():
                if _TABLE.search(name) and not is_tower(name):
                    self.shapes[name] = (rows, *shape[1:])

    def read(self, name: str, out: Tensor, part: TensorPart = WHOLE) -> None:
        origin = self._origins[name]
        if self.shapes[name] == origin.shape:
            origin.tensors.read(origin.name, out, part)
            return
        kept = self._kept_rows(name, part)
        origin.tensors.read(origin.name, out[: len(kept)], TensorPart(rows=kept))
        if len(kept) < len(out):
            out[len(kept) :] = self._new_row(origin)

    def extents(self, name: str, part: TensorPart = WHOLE) -> list[Extent]:
        origin = self._origins[name]
        if origin.tensors is not self._stored:
            return []
        if self.shapes[name] != origin.shape:
            part = TensorPart(rows=self._kept_rows(name, part))
        return origin.tensors.extents(origin.name, part)

    def _kept_rows(self, name: str, part: TensorPart) -> range:
        """Those of a resized table's rows in this part that are stored."""
        rows = range(self.shapes[name][0]) if part.rows is None else part.rows
        stored = self._origins[name].shape[0]
        return range(min(rows.start, stored), min(rows.stop, stored))

    def _new_row(self, table: _StoredAs) -> Tensor:
        """What a table's new rows hold, as the target stores it: the mean of the old ones."""
        if table.name not in self._means:
            count, *columns = table.shape
            total = torch.zeros(columns, dtype=torch.float64)
            for rows in slabs_of(range(count)):
                slab = torch.empty(len(rows), *columns)
                table.tensors.read(table.name, slab, TensorPart(rows=rows))
                total += slab.double().sum(0)
            self._means[table.name] = (total / count).float().to(self._dtype)
        return self._means[table.name]


def _filled_in(stored: Tensors, side: Side) -> dict[str, _StoredAs]:
    """The tower and the MTP layers that the model of --fill-from has, and the side lacks."""
    if side.edits.base is None:
        return {}
    store, config = side.edits.base
    base = Weights(dataclasses.replace(side, store=store, config=config, arrays=None, edits=RequestedEdits()))
    last_layer = max(_layer_number(name) for name in stored.shapes)
    origins = {}
    for name in base.shapes.keys() - stored.shapes.keys():
        if is_tower(name) or name.startswith("mtp.") or _layer_number(name) > last_layer:
            origins[name] = _StoredAs(base, name)
    return origins


def _layer_number(name: str) -> int:
    """The layer that a tensor is in, or -1."""
    match = _LAYER.fullmatch(name)
    return int(match["number"]) if match else -1


def _renumbered(name: str, kept: tuple[int, ...]) -> str | None:
    """A tensor's name once only these layers are kept, or None if its layer goes."""
    match = _LAYER.fullmatch(name)
    if not kept or not match:
        return name
    number = int(match["number"])
    if number not in kept:
        return None
    return f"{match['start']}{kept.index(number)}{match['end']}"
