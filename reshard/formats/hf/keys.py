"""The arrays of a Hugging Face checkpoint, and the logical tensors in each."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from reshard.blocks.base import Layer
from reshard.errors import InputError
from reshard.families.family import Family, Fused, Names, Outside, Padded, Parts, Prefixes, Row
from reshard.model import Arch, Keyed, Shape, layer_tensors, matrix, model_weights
from reshard.pieces import PADDING, Box, Piece, new
from reshard.vision import WholeTower

MTP_COPIES = ("embed", "head")  # some published models repeat these in each MTP layer


class Entry(NamedTuple):
    """One array of a checkpoint."""

    key: str
    members: list[tuple[str, ...]]  # logical tensors: a tuple for each expert when fused, else just one
    shape: Shape  # of each of those tensors, or of the first where `heights` differ
    fused: Fused | None = None
    mtp: bool = False
    stored: Shape | None = None  # the array's shape, where that does not follow from the members'
    top: int = 0  # its first row, where it is one of a tensor's parts
    split: bool = False  # it is a module of its own, which transformers has cut from the tensor
    halved_heads: int = 0  # if its rows are this many heads, each with its even rows before its odd ones
    heights: tuple[int, ...] = ()  # the rows of each part, where it fuses the matrices of one block

    @property
    def first_tensor(self) -> str:
        """The logical tensor that stands for the array. The others are of its kind, and are quantised if it is."""
        return self.members[0][0]

    @property
    def tensors(self) -> list[str]:
        """All the logical tensors in the array."""
        return list(itertools.chain.from_iterable(self.members))

    @property
    def is_stacked(self) -> bool:
        """Whether the array has three axes, as fused experts do."""
        return len(self.stored_shape) == 3

    @property
    def part_shapes(self) -> list[Shape]:
        """The shape of each tensor of a member."""
        if self.heights:
            return [(rows, *self.shape[1:]) for rows in self.heights]
        return [self.shape] * len(self.members[0])

    @property
    def part_rows(self) -> list[int]:
        return [matrix(shape)[0] for shape in self.part_shapes]

    @property
    def stored_shape(self) -> Shape:
        if self.stored:
            return self.stored
        if self.heights:
            return (sum(self.heights), *self.shape[1:])
        if not self.fused:
            return self.shape
        rows, *rest = self.shape
        expert = (rows * len(self.fused.parts), *rest)
        if self.fused.transposed:
            expert = expert[::-1]
        return (len(self.members), *expert)

    @property
    def member_size(self) -> int:
        """The elements of one expert, or of the whole array when it is not fused."""
        if self.heights:
            return math.prod(self.stored_shape)
        return math.prod(self.shape) * len(self.members[0])

    @property
    def padding(self) -> list[Piece]:
        """The zeros that follow its tensor, if the array is the longer."""
        if not self.stored or self.fused:
            return []
        size = self.member_size
        zeros = math.prod(self.stored) - size
        return [Piece(PADDING, Box.whole(zeros, 1), size, 1, 1)] if zeros > 0 else []

    def pieces(self, member: int, offset: int = 0) -> list[Piece]:
        """Where one member's logical tensors lie, if the member starts at this element of the array."""
        rows, columns = matrix(self.shape)
        box = Box(self.top, self.top + rows, 0, columns)
        names = self.members[member]
        if self.halved_heads:
            return list(self._row_pairs(names[0], offset))
        if not self.fused:
            return [Piece(names[0], box, offset, columns, 1)]
        row_step = columns
        column_step = 1
        if self.fused.transposed and columns > 1:
            row_step = 1
            column_step = rows * len(names)
        first_rows, rows_apart = self.spacing_of_parts()
        pieces = []
        for name, shape, first_row in zip(names, self.part_shapes, first_rows, strict=True):
            box = Box.whole(*matrix(shape))
            pieces.append(Piece(name, box, offset + first_row * row_step, rows_apart * row_step, column_step))
        return pieces

    def pieces_in_array(self, member: int) -> list[Piece]:
        """Where one member's logical tensors lie in the whole array."""
        return self.pieces(member, member * self.member_size)

    def all_pieces(self) -> list[Piece]:
        pieces = []
        for member in range(len(self.members)):
            pieces += self.pieces_in_array(member)
        return pieces

    def spacing_of_parts(self) -> tuple[list[int], int]:
        """The row of a member at which each part starts, and the step from one row of a part to the next."""
        parts = len(self.members[0])
        if self.fused and self.fused.interleaved:
            return list(range(parts)), parts
        return list(itertools.accumulate(self.part_rows[:-1], initial=0)), 1

    def _row_pairs(self, name: str, offset: int) -> Iterator[Piece]:
        """A piece for each two rows of the tensor, which lie half a head apart in the array."""
        rows, columns = matrix(self.shape)
        half = rows // self.halved_heads // 2
        for head, pair in itertools.product(range(0, rows, 2 * half), range(half)):
            top = self.top + head + 2 * pair
            yield Piece(name, Box(top, top + 2, 0, columns), offset + (head + pair) * columns, half * columns, 1)


def entries(family: Family, arch: Arch) -> Iterator[Entry]:
    """The arrays that we write, in order."""
    keys = set()
    for entry in _model_entries(family, family.prefixes[0], arch):
        if entry.key in keys:
            remedy = "Use --mtp drop." if entry.mtp else "Correct its names."
            raise InputError(f"The family {family.model_type} would keep two tensors under {entry.key}. {remedy}")
        keys.add(entry.key)
        yield entry


def other_entries(family: Family, arch: Arch) -> Iterator[Entry]:
    """Arrays that other writers may use instead, or as well."""
    for number, prefixes in enumerate(family.prefixes):
        if number:
            yield from _model_entries(family, prefixes, arch)
        if arch.tied:
            yield Entry(prefixes.fill(prefixes.output), [("embed",)], (arch.vocab, arch.hidden))
        for names in family.tower_names[1:]:
            yield from _tower_entries(names, prefixes, arch)
        for names in family.other_names:
            yield from _decoder_entries(names, prefixes, arch, range(arch.layers))
            for layer in range(arch.layers, arch.layers + arch.mtp_layers):
                yield from layer_entries(names, prefixes, arch, layer)
                yield from _mtp_copies(names, prefixes, arch, layer)


def _model_entries(family: Family, prefixes: Prefixes, arch: Arch) -> Iterator[Entry]:
    yield from map(keyed_entry, arch.keyed)
    yield from _tower_entries(family.tower_names[0] if family.tower_names else {}, prefixes, arch)
    if not arch.layers:
        return
    table = (arch.vocab, arch.hidden)
    yield Entry(prefixes.fill(prefixes.embed), [("embed",)], table)
    yield from _decoder_entries(family.names, prefixes, arch, range(arch.layers), family)
    for weight in model_weights(arch):
        yield Entry(prefixes.fill(str(family.names[weight.name])), [(weight.name,)], weight.shape)
    if arch.final_norm:
        yield Entry(prefixes.fill(prefixes.norm), [("norm",)], (arch.hidden,))
    if arch.labels:
        yield Entry(prefixes.fill(prefixes.score), [("head",)], (arch.labels, arch.hidden))
        if arch.head_bias:
            yield Entry(_key(prefixes.fill(prefixes.score), ".bias"), [("head.bias",)], (arch.labels,))
    elif not arch.tied:
        yield Entry(prefixes.fill(prefixes.output), [("head",)], table)
    names = {**family.names, **family.mtp_names}
    for layer in range(arch.layers, arch.layers + arch.mtp_layers):
        yield from layer_entries(names, prefixes, arch, layer, family)
        yield from _mtp_copies(names, prefixes, arch, layer)


def keyed_entry(keyed: Keyed) -> Entry:
    """The array of a tensor that no block knows."""
    members: list[tuple[str, ...]] = [(weight.name,) for weight in keyed.weights]
    shape = keyed.weights[0].shape
    if keyed.stacked:
        return Entry(keyed.key, members, shape, Fused(keyed.key, ("",)))
    return Entry(keyed.key, members, shape, stored=keyed.shape)


def _mtp_copies(names: Names, prefixes: Prefixes, arch: Arch, layer: int) -> Iterator[Entry]:
    for name in MTP_COPIES:
        if name in names:
            key = f"{prefixes.before('mtp.', layer, arch.layers)}{names[name]}"
            yield Entry(key, [("embed" if arch.tied else name,)], (arch.vocab, arch.hidden), mtp=True)


def in_stored_spelling(
    family: Family, arch: Arch, stored: Callable[[], Collection[str]], always: bool = False
) -> Family:
    """The family, writing whichever of its spellings these keys have. Most do so only if `always`."""
    if not (family.follows_headers or always):
        return family
    keys = {key.removesuffix("_packed").removesuffix("_blocks") for key in stored()}
    prefixes = next((one for one in family.prefixes if one.fill(one.embed) in keys), family.prefixes[0])
    saved = _SavedKeys(keys, family, prefixes, arch)
    usual_mtp = {**family.names, **family.mtp_names}
    names = saved.names(family.names, range(arch.layers))
    mtp_names = saved.names(usual_mtp, range(arch.layers, len(arch.stack)))
    if arch.mtp_layers and saved.has(layer_entries({"mtp.norm": mtp_names["mtp.norm"]}, prefixes, arch, arch.layers)):
        mtp_names = {**_without_copies(mtp_names), **saved.copies(usual_mtp)}
    return dataclasses.replace(
        family,
        names=_without_copies(names),
        mtp_names=mtp_names,
        other_names=(*family.other_names, usual_mtp),
        prefixes=tuple(dict.fromkeys([prefixes, *family.prefixes])),
    )


class _SavedKeys(NamedTuple):
    """The keys of a checkpoint, which show how it spells its family's names."""

    keys: Collection[str]
    family: Family
    prefixes: Prefixes
    arch: Arch

    def has(self, wanted: Iterable[Entry]) -> bool:
        """Whether there are such entries, and all of them are saved."""
        keys = [entry.key for entry in wanted]
        return bool(keys) and all(key in self.keys for key in keys)

    def names(self, usual: Names, layers: range) -> Names:
        """The usual names, but for each spelling that all these layers have."""
        names = dict(usual)
        for spelling in (self.family.names, *self.family.other_names):
            by_layer = (layer_entries(spelling, self.prefixes, self.arch, layer) for layer in layers)
            if not self.has(itertools.chain.from_iterable(by_layer)):
                continue
            for name, key in _without_copies(spelling).items():
                if not _is_turned(names.get(name), key):
                    names[name] = key
        return names

    def copies(self, usual: Names) -> Names:
        """The names of the copies that the first MTP layer has."""
        copies = {}
        for spelling, name in itertools.product((usual, *self.family.other_names), MTP_COPIES):
            if name not in spelling:
                continue
            copy = {name: spelling[name]}
            if self.has(_mtp_copies(copy, self.prefixes, self.arch, self.arch.layers)):
                copies.update(copy)
        return copies


def _without_copies(names: Names) -> Names:
    return {name: key for name, key in names.items() if name not in MTP_COPIES}


def _is_turned(one: object, other: object) -> bool:
    """Whether they are one key in two orientations, which keys alone cannot choose between."""
    return isinstance(one, Fused) and isinstance(other, Fused) and one.key == other.key


def _tower_entries(names: Names, prefixes: Prefixes, arch: Arch) -> Iterator[Entry]:
    if not arch.vision:
        return
    for name, shape in arch.vision.tensors():
        part, rest = name.split(".", 1)
        prefix = prefixes.tower if part == "vision" else prefixes.projector
        if isinstance(arch.vision, WholeTower):
            yield Entry(prefix + rest, [(name,)], shape)
            continue
        layer = ""
        if rest.startswith("layers."):
            _, layer, rest = rest.split(".", 2)
        stem, bias = _split_bias(rest)
        named = names[stem]
        if isinstance(named, str):
            stored = (1, *shape) if stem == "positions" else None
            yield Entry(prefix + _key(named.replace("{}", layer), bias), [(name,)], shape, stored=stored)
        elif isinstance(named, Fused) and stem.endswith(f".{named.parts[0]}"):
            members = [_fused_names(f"vision.layers.{layer}.attn", named, bias)]
            heights = (shape[0],) * len(named.parts)
            yield Entry(prefix + _key(named.key.replace("{}", layer), bias), members, shape, named, heights=heights)


def _decoder_entries(
    names: Names, prefixes: Prefixes, arch: Arch, layers: range, complete_for: Family | None = None
) -> Iterator[Entry]:
    """The entries of decoder layers. Those of equal layers are worked out once, and then given each one's prefixes."""
    unprefixed: dict[Layer, list[Entry]] = {}
    outside = {name: named for name, named in names.items() if isinstance(named, Outside)}
    for layer in layers:
        blocks = arch.stack[layer]
        if blocks not in unprefixed:
            unprefixed[blocks] = list(_entries_at(_LayerPlace("", "", ""), names, arch, layer, complete_for))
        name_prefix = f"layers.{layer}."
        key_prefix = prefixes.before("", layer, arch.layers)
        # This runs for each of a hundred thousand weights, so it unpacks and builds entries by position.
        for key, members, shape, fused, mtp, stored, top, split, halved, heights in unprefixed[blocks]:
            if fused:
                members = [tuple(name_prefix + name for name in member) for member in members]
            else:
                members = [(name_prefix + members[0][0],)]
            yield new(Entry, (key_prefix + key, members, shape, fused, mtp, stored, top, split, halved, heights))
        if outside:
            yield from _outside_entries(outside, prefixes, arch, layer)


def _outside_entries(outside: dict[str, Outside], prefixes: Prefixes, arch: Arch, layer: int) -> Iterator[Entry]:
    for name, shape in layer_tensors(arch, layer):
        if name in outside:
            key = prefixes.fill(outside[name].key, layer - outside[name].first)
            yield Entry(key, [(f"layers.{layer}.{name}",)], shape)


class _LayerPlace(NamedTuple):
    """The prefixes of one layer."""

    name: str  # of its logical tensors
    key: str
    mtp_key: str  # of the keys of the tensors whose names start with "mtp."


def layer_entries(
    names: Names, prefixes: Prefixes, arch: Arch, layer: int, complete_for: Family | None = None
) -> Iterator[Entry]:
    """The entries of one layer. A tensor with no name is skipped, unless the names are `complete_for` a family."""
    place = _LayerPlace(
        name=f"layers.{layer}.",
        key=prefixes.before("", layer, arch.layers),
        mtp_key=prefixes.before("mtp.", layer, arch.layers),
    )
    return _entries_at(place, names, arch, layer, complete_for)


def _entries_at(
    place: _LayerPlace, names: Names, arch: Arch, layer: int, complete_for: Family | None
) -> Iterator[Entry]:
    mtp = layer >= arch.layers
    shapes = dict(layer_tensors(arch, layer))
    for name, shape in shapes.items():
        stem, bias = _split_bias(name)
        expert = ""
        if stem.startswith("experts."):
            _, expert, part = stem.split(".")
            stem = f"experts.{part}"
        named = names.get(stem)
        if named is None:
            if complete_for:
                raise InputError(f"The family {complete_for.model_type} has no name for {name}. Add it to its names.")
            continue
        if isinstance(named, Outside):  # its key has no part in the layer's place
            continue

        prefix = place.mtp_key if name.startswith("mtp.") else place.key
        alone: list[tuple[str, ...]] = [(place.name + name,)]
        if isinstance(named, str):
            stored = _stored(named, shape)
            yield Entry(prefix + _key(named.replace("{}", expert), bias), alone, shape, None, mtp, stored)
            continue
        if isinstance(named, Parts):
            for number, (top, part_shape) in enumerate(_row_runs(shape, arch.get(named.field))):
                yield Entry(prefix + named.key.format(number), alone, part_shape, mtp=mtp, top=top)
            continue

        # A fused array holds several tensors, and is yielded at the first of them.
        key = prefix + _key(named.key, bias)
        module, _, part = stem.partition(".")
        if part not in named.parts or not (expert or _can_be_joined(module, named, names, shapes)):
            raise InputError(f"A family names {name} by Fused, whose parts must all have that name, and one width.")
        if not expert:
            if part == named.parts[0]:
                members = [_fused_names(place.name + module, named, bias)]
                heights = tuple(shapes[one][0] for one in _fused_names(module, named, ""))
                yield Entry(key, members, shape, named, mtp, heights=heights)
        elif expert == "0" and part == named.parts[0]:
            members = [_fused_names(f"{place.name}experts.{number}", named, bias) for number in range(arch.experts)]
            yield Entry(key, members, shape, named, mtp)


def _stored(key: str, shape: Shape) -> Shape | None:
    """The shape of the array under this key, where it is not its tensor's."""
    if isinstance(key, Row):
        return 1, *shape
    if isinstance(key, Padded):
        (size,) = shape
        return (size + -size % key.MULTIPLE,)
    return None


def _can_be_joined(module: str, fused: Fused, names: Names, shapes: dict[str, Shape]) -> bool:
    parts = _fused_names(module, fused, "")
    if not all(names.get(part) == fused and part in shapes for part in parts):
        return False
    if fused.interleaved:
        return len({shapes[part] for part in parts}) == 1
    return len({shapes[part][1:] for part in parts}) == 1


def _fused_names(module: str, fused: Fused, bias: str) -> tuple[str, ...]:
    return tuple(f"{module}.{part}{bias}" for part in fused.parts)


def _row_runs(shape: Shape, count: int) -> Iterator[tuple[int, Shape]]:
    """The first row and the shape of each run, when a matrix is cut into this many."""
    rows, *rest = shape
    step = -(-rows // count)
    for top in range(0, rows, step):
        yield top, (min(step, rows - top), *rest)


def _split_bias(name: str) -> tuple[str, str]:
    """The name of the weight, and ".bias" if this is its bias."""
    if name.endswith(".bias"):
        return name.removesuffix(".bias"), ".bias"
    return name, ""


def _key(weight: str, bias: str) -> str:
    """The key of a weight, or of its bias."""
    if not bias:
        return weight
    if weight.endswith(".weight"):
        return weight.removesuffix("weight") + "bias"
    return f"{weight}_bias"
