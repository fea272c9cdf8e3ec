"""The keys of a torch_dist target, and which layer's or expert's parameter fills each place on their stacked axes."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from reshard.checkpoint.target import Contents, WriteOptions
from reshard.errors import InputError
from reshard.formats.megatron import familyless
from reshard.formats.megatron.keys import layer_key
from reshard.formats.megatron.params import EMBEDDING, EXPERTS, OUTPUT, Param, Params, Site, vocabulary
from reshard.formats.megatron.towers.tower import LAYERS, Tower, language_prefix
from reshard.layout import Layout
from reshard.loaders import LOADERS
from reshard.pieces import new


class Slot(NamedTuple):
    """One layer's or expert's share of a key."""

    prefix: str  # of the key
    param: Param
    logical: str  # the prefix of its logical tensors
    ranks: int
    position: tuple[int, ...] = ()  # on the stacked axes
    axes: tuple[int, ...] = ()


def key_scheme(contents: Contents, writing: WriteOptions) -> str:
    """The scheme of --key-scheme, unless copied keys or copied arguments leave the loader only one."""
    model = contents.model
    asked = writing.key_scheme
    carried = [layer_key(tensor.key) for tensor in model.arch.keyed]
    layered = [key for key in carried if key and not key.mtp]
    needed = asked
    if layered:
        needed = "stacked" if layered[0].number is None else "per-layer"
    if model.family_name is None and familyless.lists_layers(contents.saved_run.args):
        needed = "per-layer"
    if asked not in ("auto", needed):
        raise InputError(f"What is carried as it was saved needs {needed} keys. Leave out --key-scheme.")
    return needed


def is_stacked(params: Params, scheme: str) -> bool:
    """Whether one key holds a parameter of all the decoder's layers."""
    if scheme == "stacked" and not params.stackable:
        raise InputError("The model has layers of several kinds, which cannot be stacked. Use --key-scheme per-layer.")
    if scheme == "stacked" and params.listed:
        raise InputError(f"{LOADERS[params.build.loader].title} asks for keys by layer. Leave out --key-scheme.")
    return params.stackable and scheme != "per-layer" and not params.listed


class Slots:
    """Walks a target's parameters in the order in which they are written."""

    def __init__(self, contents: Contents, params: Params, layout: Layout, vocab_rows: int) -> None:
        self._contents = contents
        self._params = params
        self._layout = layout
        self._vocab_rows = vocab_rows

    def every(self, stacked: bool) -> Iterator[Slot]:
        yield from self._tower()
        if self._params.arch.layers:
            yield from self._language(stacked)

    def _tower(self) -> Iterator[Slot]:
        tp = self._layout.tp
        tower = Tower(self._params, tp)
        for param in tower.single:
            yield Slot("", dataclasses.replace(param, name=tower.key(param.name)), "", tp)
        for layer in range(tower.layers):
            for param in tower.per_layer:
                yield Slot(tower.key(LAYERS), param, tower.logical.format(layer), tp, (layer,), (tower.layers,))

    def _language(self, stacked: bool) -> Iterator[Slot]:
        params = self._params
        root = language_prefix(params)
        for param in (self._table(EMBEDDING), *params.first):
            yield Slot(root, param, "", self._layout.tp)
        for number, site in enumerate(params.decoder):
            prefix = f"{root}decoder.layers." if stacked else f"{root}decoder.layers.{number}."
            yield from self._layer(prefix, site, stacked)
        for param in params.final:
            yield Slot(root, param, "", self._layout.tp)
        if not params.arch.tied:
            yield Slot(root, self._table(OUTPUT), "", self._layout.tp)
        for prefix, site in params.mtp_sites():
            yield from self._layer(root + prefix, site, stacked=False)

    def _table(self, name: str) -> Param:
        return vocabulary(name, self._params.arch, self._vocab_rows, self._contents.tensors)

    def _layer(self, prefix: str, site: Site, stacked: bool) -> Iterator[Slot]:
        for param in site.module.params:
            for part in param.keyed:
                position, axes = self._place(site, part.name, stacked)
                yield Slot(prefix, part, site.logical, self._layout.tp, position, axes)
        if site.module.expert:
            yield from self._experts(prefix, site, stacked)

    def _experts(self, prefix: str, site: Site, stacked: bool) -> Iterator[Slot]:
        """Experts have a stacked axis under either scheme."""
        count = self._params.arch.experts
        etp = self._layout.etp
        module = f"{prefix}{site.module.inner}{EXPERTS}experts."
        position, axes = self._place(site, EXPERTS, stacked)
        axes = (*axes, count)
        logicals = [f"{site.logical}experts.{expert}." for expert in range(count)]
        positions = [(*position, expert) for expert in range(count)]
        for expert, param in site.module.routed(count, self._contents.model.family.fuses_experts):
            yield new(Slot, (module, param, logicals[expert], etp, positions[expert], axes))  # `new` is for speed

    def _place(self, site: Site, key: str, stacked: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The layer's position on the key's stacked axes, and those axes."""
        if not stacked:
            return (), ()
        holders = self._params.holders[key]
        return (holders.index(site),), (len(holders),)
