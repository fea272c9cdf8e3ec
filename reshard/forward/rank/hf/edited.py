"""A checkpoint's tensors with --fill-from, --layers and --vocab-size applied, by their stored names alone."""

import dataclasses
import re

import torch

from reshard.forward import configs
from reshard.forward.rank.hf.names import is_tower
from reshard.forward.rank.hf.weights import Tensors, Weights
from reshard.forward.rank.tensors import Tensor, slabs, torch_dtype
from reshard.forward.records import Run
from reshard.forward.request import Edits, Side

_LAYER = re.compile(r"((?:model\.|language_model\.|backbone\.)*layers\.)(\d{1,6})(\..+)")
_TABLE = re.compile(r"(^|\.)(embed_tokens|embeddings|embed|lm_head|head)\.weight$")


class Edited:
    def __init__(self, stored: Tensors, side: Side, run: Run) -> None:
        self.precision = stored.precision
        self._dtype = torch_dtype(run.merged)
        edits = side.edits
        origins = {name: (stored, name) for name in stored.shapes}
        if edits.base:
            store, config = edits.base
            base = Weights(dataclasses.replace(side, store=store, config=config, arrays=None, edits=Edits()))
            last = max(int(found[2]) for found in map(_LAYER.fullmatch, stored.shapes) if found)
            for name in base.shapes.keys() - stored.shapes.keys():
                if is_tower(name) or name.startswith("mtp.") or ((at := _LAYER.fullmatch(name)) and int(at[2]) > last):
                    origins[name] = base, name
        self._origins = {new: origin for name, origin in origins.items() if (new := _renumbered(name, edits.layers))}
        self.shapes = {name: weights.shapes[old] for name, (weights, old) in self._origins.items()}
        for name in filter(_TABLE.search, self.shapes) if edits.resized else ():
            if not is_tower(name):
                self.shapes[name] = (configs.language(side.config)["vocab_size"], *self.shapes[name][1:])

    def read(self, name: str, out: Tensor, expert: int | None = None) -> None:
        weights, old = self._origins[name]
        if self.shapes[name] == weights.shapes[old]:
            weights.read(old, out, expert)
            return
        weights.read(old, table := torch.empty(weights.shapes[old]))
        mean = sum(part.double().sum(0) for part in slabs(table)) / len(table)
        out[len(table) :] = torch.as_tensor(mean).float().to(self._dtype)  # as the target stores it
        out[: len(table)] = table[: len(out)]


def _renumbered(name: str, kept: tuple[int, ...]) -> str | None:
    if not kept or not (found := _LAYER.fullmatch(name)):
        return name
    return f"{found[1]}{kept.index(int(found[2]))}{found[3]}" if int(found[2]) in kept else None
