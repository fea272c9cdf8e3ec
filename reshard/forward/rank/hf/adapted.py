"""A Hugging Face checkpoint's tensors with an adapter merged in as they are read."""

import torch

from reshard.errors import some
from reshard.forward.adapters.changes import HEAD, SCORE, TABLE, misfit, plain_name, unchecked
from reshard.forward.adapters.read import read_adapter
from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.hf.weights import WHOLE, TensorPart, Tensors
from reshard.forward.rank.merge import merged
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import RunSpec
from reshard.forward.request import Side


class AdaptedWeights:
    def __init__(self, base: Tensors, side: Side, run: RunSpec) -> None:
        self._base = base
        self._run = run
        self.precision = base.precision
        self.shapes = dict(base.shapes)
        self._store, changes = read_adapter(side)
        stored = {plain_name(name): name for name in self.shapes}
        self._aliases: dict[str, str] = {}
        if SCORE in changes and changes[SCORE].whole:  # the adapter may turn a language model into a classifier
            self.shapes.pop(HEAD, None)
            self.shapes[SCORE] = changes[SCORE].shape
        elif changes.keys() & {TABLE, HEAD} and not stored.keys() & {HEAD, SCORE} and TABLE in stored:
            # The base's tables are tied. PEFT adapts each of the two alone, starting from the one that is stored.
            self._aliases[HEAD] = stored[TABLE]
            self.shapes[HEAD] = self.shapes[stored[TABLE]]
        self._changes = {}
        for name in self.shapes:
            if change := changes.pop(plain_name(name), None):
                self._changes[name] = change
        if changes:
            raise unchecked(f"a change to {some(changes)}, which the base lacks under that name")
        for name, change in self._changes.items():
            if change.whole and plain_name(name) in (TABLE, HEAD):  # training may have resized them
                self.shapes[name] = (change.whole.shape[0], *self.shapes[name][1:])
            if change.shape != self.shapes[name]:
                raise misfit(name, change, list(self.shapes[name]))

    def read(self, name: str, out: Tensor, part: TensorPart = WHOLE) -> None:
        change = self._changes.get(name)
        name = self._aliases.get(name, name)
        if change is None:
            self._base.read(name, out, part)
            return
        base = torch.empty(out.shape)
        if not change.whole:
            self._base.read(name, base, part)
        rows = None if part.rows is None else slice(part.rows.start, part.rows.stop)
        out.copy_(merged(self._store, change, base, self._run, rows))

    def extents(self, name: str, part: TensorPart = WHOLE) -> list[Extent]:
        change = self._changes.get(name)
        if change and change.whole:
            return []
        return self._base.extents(self._aliases.get(name, name), part)
