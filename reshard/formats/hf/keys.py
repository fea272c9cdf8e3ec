"""The arrays of a Hugging Face checkpoint, and the logical tensors in each."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from reshard.blocks.base import Layer
from reshard.errors import InputError
from reshard.families.family import Family, Fused, Names, Parts, Prefixes, Row
from reshard.model import Arch, Keyed, Shape, layer_tensors, matrix, model_weights
from reshard.pieces import Box, Piece, new
from reshard.vision import WholeTower

_COPIED = ("embed", "head")


class Entry(NamedTuple):
    key: str
    members: list[tuple[str, ...]]  # logical tensors: a tuple for each expert when fused, else just one
    shape: Shape  # of each member
    fused: Fused | None = None
    mtp: bool = False
    stored: Shape | None = None  # the array's shape, where that does not follow from the members'
    top: int = 0  # its first row, where it is one of a tensor's parts

    @property
    def stored_shape(self) -> Shape:
        if self.stored:
            return self.stored
        shape = self.shape
        if self.fused:
            inner = (shape[0] * len(self.fused.parts), *shape[1:])
            shape = (len(self.members), *(inner[::-1] if self.fused.transposed else inner))
        return shape

    @property
    def member_size(self) -> int:
        """The elements of one expert, or of the whole array when it is not fused."""
        return math.prod(self.shape) * len(self.members[0])

    def pieces(self, member: int, offset: int = 0) -> list[Piece]:
        rows, columns = matrix(self.shape)
        box = Box(self.top, self.top + rows, 0, columns)
        names = self.members[member]
        if not self.fused:
            return [Piece(names[0], box, offset, columns, 1)]
        row_step, column_step = (1, rows * len(names)) if self.fused.transposed and columns > 1 else (columns, 1)
        apart, step = (1, len(names)) if self.fused.interleaved else (rows, 1)
        return [
            Piece(name, box, offset + i * apart * row_step, step * row_step, column_step)
            for i, name in enumerate(names)
        ]


def entries(family: Family, arch: Arch) -> Iterator[Entry]:
    """The arrays that we write, in order."""
    keys = set()
    for entry in _spelling(family, family.prefixes[0], arch):
        if entry.key in keys:
            remedy = "Use --mtp drop." if entry.mtp else "Correct its names."
            raise InputError(f"The family {family.model_type} would keep two tensors under {entry.key}. {remedy}")
        keys.add(entry.key)
        yield entry


def other_entries(family: Family, arch: Arch) -> Iterator[Entry]:
    """Arrays that other writers may use instead, or as well."""
    for number, prefixes in enumerate(family.prefixes):
        if number:
            yield from _spelling(family, prefixes, arch)
        if arch.tied:
            yield Entry(prefixes.spelt(prefixes.output), [("embed",)], (arch.vocab, arch.hidden))
        for names in family.tower_names[1:]:
            yield from _tower(names, prefixes, arch)
        for names in family.other_names:
            yield from _layers(names, prefixes, arch, range(arch.layers))
            for layer in range(arch.layers, arch.layers + arch.mtp_layers):
                yield from layer_entries(names, prefixes, arch, layer)
                yield from _copies(names, prefixes, arch, layer)


def _spelling(family: Family, prefixes: Prefixes, arch: Arch) -> Iterator[Entry]:
    yield from map(keyed_entry, arch.keyed)
    yield from _tower(family.tower_names[0] if family.tower_names else {}, prefixes, arch)
    if not arch.layers:
        return
    table = (arch.vocab, arch.hidden)
    yield Entry(prefixes.spelt(prefixes.embed), [("embed",)], table)
    yield from _layers(family.names, prefixes, arch, range(arch.layers), family)
    for weight in model_weights(arch):
        yield Entry(prefixes.spelt(str(family.names[weight.name])), [(weight.name,)], weight.shape)
    if arch.final_norm:
        yield Entry(prefixes.spelt(prefixes.norm), [("norm",)], (arch.hidden,))
    if arch.labels:
        yield Entry(prefixes.spelt(prefixes.score), [("head",)], (arch.labels, arch.hidden))
        if arch.head_bias:
            yield Entry(_key(prefixes.spelt(prefixes.score), ".bias"), [("head.bias",)], (arch.labels,))
    elif not arch.tied:
        yield Entry(prefixes.spelt(prefixes.output), [("head",)], table)
    names = {**family.names, **family.mtp_names}
    for layer in range(arch.layers, arch.layers + arch.mtp_layers):
        yield from layer_entries(names, prefixes, arch, layer, family)
        yield from _copies(names, prefixes, arch, layer)


def keyed_entry(keyed: Keyed) -> Entry:
    members = [(weight.name,) for weight in keyed.weights]
    shape = keyed.weights[0].shape
    if keyed.stacked:
        return Entry(keyed.key, list(members), shape, Fused(keyed.key, ("",)))
    return Entry(keyed.key, list(members), shape, stored=keyed.shape)


def _copies(names: Names, prefixes: Prefixes, arch: Arch, layer: int) -> Iterator[Entry]:
    """Some releases repeat the embedding and the head in each MTP layer."""
    for name in _COPIED if layer >= arch.layers else ():
        if name in names:
            key = f"{prefixes.before('mtp.', layer, arch.layers)}{names[name]}"
            yield Entry(key, [("embed" if arch.tied else name,)], (arch.vocab, arch.hidden), mtp=True)


def as_spelt(family: Family, arch: Arch, stored: Callable[[], Collection[str]], always: bool = False) -> Family:
    """The family, writing whichever of its spellings these keys have. Most do so only if `always`."""
    if not (family.follows_headers or always):
        return family
    keys = {key.removesuffix("_packed").removesuffix("_blocks") for key in stored()}
    prefixes = next((p for p in family.prefixes if p.spelt(p.embed) in keys), family.prefixes[0])

    def has(found: Iterable[Entry]) -> bool:
        return {entry.key in keys for entry in found} == {True}

    def spelling(usual: Names, layers: range) -> dict[str, str | Fused | Parts]:
        names = dict(usual)
        for other in (family.names, *family.other_names):
            if has(entry for layer in layers for entry in layer_entries(other, prefixes, arch, layer)):
                names |= {
                    name: key for name, key in other.items() if name not in _COPIED and not _turns(names.get(name), key)
                }
        return names

    usual = {**family.names, **family.mtp_names}
    mtp = spelling(usual, range(arch.layers, len(arch.stack)))
    if arch.mtp_layers and has(layer_entries({"mtp.norm": mtp["mtp.norm"]}, prefixes, arch, arch.layers)):
        copies = ({name: names[name]} for names in (usual, *family.other_names) for name in _COPIED if name in names)
        mtp = {name: key for name, key in mtp.items() if name not in _COPIED}
        for copy in copies:
            mtp |= copy if has(_copies(copy, prefixes, arch, arch.layers)) else {}
    return dataclasses.replace(
        family,
        names={name: key for name, key in spelling(family.names, range(arch.layers)).items() if name not in _COPIED},
        mtp_names=mtp,
        other_names=(*family.other_names, usual),
        prefixes=tuple(dict.fromkeys([prefixes, *family.prefixes])),
    )


def _turns(one: object, other: object) -> bool:
    """Whether they are one key in two orientations, which keys alone cannot choose between."""
    return isinstance(one, Fused) and isinstance(other, Fused) and one.key == other.key


def _tower(names: Names, prefixes: Prefixes, arch: Arch) -> Iterator[Entry]:
    for name, shape in arch.vision.tensors() if arch.vision else ():
        part, rest = name.split(".", 1)
        prefix = prefixes.tower if part == "vision" else prefixes.projector
        if isinstance(arch.vision, WholeTower):
            yield Entry(prefix + rest, [(name,)], shape)
            continue
        _, layer, rest = rest.split(".", 2) if rest.startswith("layers.") else ("", "", rest)
        stem, bias = _split_bias(rest)
        named = names[stem]
        if isinstance(named, str):
            stored = (1, *shape) if stem == "positions" else None
            yield Entry(prefix + _key(named.replace("{}", layer), bias), [(name,)], shape, stored=stored)
        elif isinstance(named, Fused) and stem.endswith(f".{named.parts[0]}"):
            members = [tuple(f"vision.layers.{layer}.attn.{x}{bias}" for x in named.parts)]
            stored = (shape[0] * len(named.parts), *shape[1:])
            yield Entry(prefix + _key(named.key.replace("{}", layer), bias), members, shape, named, stored=stored)


def _layers(
    names: Names, prefixes: Prefixes, arch: Arch, layers: range, complete_for: Family | None = None
) -> Iterator[Entry]:
    """Of decoder layers. Equal ones are spelt once, and then renumbered."""
    spelt: dict[Layer, list[Entry]] = {}
    for layer in layers:
        if (blocks := arch.stack[layer]) not in spelt:
            spelt[blocks] = list(_spelt(names, arch, layer, "", "", "", complete_for))
        ours = f"layers.{layer}."
        theirs = prefixes.before("", layer, arch.layers)
        for entry in spelt[blocks]:
            members = (
                [tuple(ours + n for n in each) for each in entry[1]] if entry.fused else [(ours + entry[1][0][0],)]
            )
            yield new(Entry, (theirs + entry[0], members, *entry[2:]))


def layer_entries(
    names: Names, prefixes: Prefixes, arch: Arch, layer: int, complete_for: Family | None = None
) -> Iterator[Entry]:
    inner, outer = (prefixes.before(start, layer, arch.layers) for start in ("", "mtp."))
    return _spelt(names, arch, layer, f"layers.{layer}.", inner, outer, complete_for)


def _spelt(
    names: Names, arch: Arch, layer: int, ours: str, inner: str, outer: str, complete_for: Family | None
) -> Iterator[Entry]:
    mtp = layer >= arch.layers
    for name, shape in layer_tensors(arch, layer):
        stem, bias = _split_bias(name)
        theirs = outer if name.startswith("mtp.") else inner
        expert = ""
        if stem.startswith("experts."):
            _, expert, part = stem.split(".")
            stem = f"experts.{part}"
        named = names.get(stem)
        if isinstance(named, str):
            stored = (1, *shape) if isinstance(named, Row) else None
            yield Entry(theirs + _key(named.replace("{}", expert), bias), [(ours + name,)], shape, None, mtp, stored)
        elif isinstance(named, Parts):
            step = -(-shape[0] // arch.get(named.field))
            for number, top in enumerate(range(0, shape[0], step)):
                rows = (min(step, shape[0] - top), *shape[1:])
                yield Entry(theirs + named.key.format(number), [(ours + name,)], rows, mtp=mtp, top=top)
        elif named and stem.startswith(("mlp.", "shared.")):
            module, _, part = stem.partition(".")
            members = [tuple(f"{ours}{module}.{p}{bias}" for p in named.parts)]
            stored = (2 * shape[0], *shape[1:])
            yield from [Entry(theirs + _key(named.key, bias), members, shape, named, mtp, stored)] * (part == "gate")
        elif named and not (expert and part in named.parts):
            raise InputError(f"A family names {name} by Fused, which holds only the listed matrices of the experts.")
        elif named and expert == "0" and part == named.parts[0]:
            members = [tuple(f"{ours}experts.{e}.{p}{bias}" for p in named.parts) for e in range(arch.experts)]
            yield Entry(theirs + _key(named.key, bias), members, shape, named, mtp)
        elif named is None and complete_for:
            raise InputError(f"The family {complete_for.model_type} has no name for {name}. Add it to its names.")


def _split_bias(name: str) -> tuple[str, str]:
    return (name[:-5], ".bias") if name.endswith(".bias") else (name, "")


def _key(weight: str, bias: str) -> str:
    if not bias:
        return weight
    return weight.removesuffix("weight") + "bias" if weight.endswith(".weight") else f"{weight}_bias"
