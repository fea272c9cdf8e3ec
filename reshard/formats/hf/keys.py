"""The entries of a model: the keys under which a Hugging Face checkpoint holds its logical tensors."""

from collections.abc import Iterator
from typing import NamedTuple

from reshard.blocks.base import Layer
from reshard.errors import InputError
from reshard.families.family import Family, Fused, Names, Outside, Padded, Parts, Prefixes, Row
from reshard.formats.hf.entry import Entry
from reshard.model import Arch, Keyed, Shape, layer_tensors, model_weights
from reshard.pieces import new
from reshard.vision import WholeTower

MTP_COPIES = ("embed", "head")  # some published models repeat these in each MTP layer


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
                yield from mtp_copies(names, prefixes, arch, layer)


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
        yield from mtp_copies(names, prefixes, arch, layer)


def keyed_entry(keyed: Keyed) -> Entry:
    """The array of a tensor that no block knows."""
    members: list[tuple[str, ...]] = [(weight.name,) for weight in keyed.weights]
    shape = keyed.weights[0].shape
    if keyed.stacked:
        return Entry(keyed.key, members, shape, Fused(keyed.key, ("",)))
    return Entry(keyed.key, members, shape, stored=keyed.shape)


def mtp_copies(names: Names, prefixes: Prefixes, arch: Arch, layer: int) -> Iterator[Entry]:
    """The copies of the embedding and the head in an MTP layer, of those that have a name."""
    for name in MTP_COPIES:
        if name in names:
            key = f"{prefixes.before('mtp.', layer, arch.layers)}{names[name]}"
            yield Entry(key, [("embed" if arch.tied else name,)], (arch.vocab, arch.hidden), mtp=True)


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
