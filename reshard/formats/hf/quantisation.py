"""The arrays that hold a quantised weight under Hugging Face's keys. reshard/encodings says what each form is."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from reshard.encodings import registry
from reshard.encodings.base import ArrayHeader, Component, Config, Encoding, HeaderOf, UndecodableError
from reshard.errors import InputError
from reshard.families.family import Fused, NoFamilyError
from reshard.formats.hf.entry import Entry
from reshard.model import Shape

_UNDECODABLE = re.compile(r"[._](zero_point|g_idx|pre_quant_scale)$")
_ACTIVATIONS = re.compile(r"(\.(input|input_global|output|activation|[qkv]|kv|prob)|_proj_activation)_scale$")


def components(weight: Entry, encoding: Encoding | None) -> list[Entry]:
    """The entries of a weight that is stored in this encoding."""
    if encoding is None:
        return [weight]
    fused = _as_encoded(weight, encoding)
    if blocks_straddle(weight, encoding):
        # By its key, the array is one matrix and decodes.
        raise NoFamilyError(
            f"In {encoding.title}, the blocks of {weight.key} straddle its parts. Convert it with --to hf --dtype bf16 "
            "first, or save the parts one by one."
        )
    entries = []
    by_part = [encoding.shapes(shape) for shape in weight.part_shapes]
    for component, shape, *others in zip(encoding.components, *by_part, strict=True):
        if not component.suffix and shape == weight.shape and fused is weight.fused:
            entries.append(weight)
            continue
        members = [tuple(name + component.suffix for name in names) for names in weight.members]
        entry = weight._replace(key=component.key(weight.key), members=members, shape=shape, fused=fused, stored=None)
        if weight.heights:
            entry = entry._replace(heights=tuple(part[0] for part in (shape, *others)))
        if component.group:
            *outer, columns = entry.stored_shape
            entry = entry._replace(stored=(*outer, columns // component.group, component.group))
        entries.append(entry)
    return entries


def _as_encoded(weight: Entry, encoding: Encoding) -> Fused | None:
    if weight.fused and encoding.upright:
        return weight.fused._replace(transposed=False)
    return weight.fused


def blocks_straddle(weight: Entry, encoding: Encoding) -> bool:
    """Whether the blocks of a fused array are other than those of the matrices in it."""
    fused = _as_encoded(weight, encoding)
    if not fused:
        return False
    if fused.transposed and not encoding.symmetric:
        return True
    if weight.heights and _shares_a_component(weight, encoding):
        return True
    if len(fused.parts) == 1 or encoding.block_rows == 1:
        return False
    return fused.interleaved or any(rows % encoding.block_rows for rows in weight.part_rows[:-1])


def _shares_a_component(weight: Entry, encoding: Encoding) -> bool:
    """Whether the parts of a joined matrix have an array in common, such as one scale for all."""
    by_part = [encoding.shapes(shape) for shape in weight.part_shapes]
    for whole, *parts in zip(encoding.shapes(weight.stored_shape), *by_part, strict=True):
        if not whole or whole[0] != sum(part[0] for part in parts):
            return True
    return False


class ArrayPattern(NamedTuple):
    """One array of a weight, as all weights of its shape and form have it."""

    suffix: str
    key: Callable[[str], str]
    dtype: str
    stored_shape: Shape
    shape: Shape


def pattern(weight: Entry, encoding: Encoding | None, dtypes: Iterable[str]) -> list[ArrayPattern]:
    """The arrays of a weight that is stored in this encoding and in these types."""
    kinds = encoding.components if encoding else Encoding.components
    parts = zip(kinds, components(weight, encoding), dtypes, strict=True)
    return [ArrayPattern(part.suffix, part.key, dtype, entry.stored_shape, entry.shape) for part, entry, dtype in parts]


def recogniser(
    config: Config, arrays: Mapping[str, ArrayHeader], header_of: HeaderOf, where: str
) -> Callable[[Entry], Encoding | None]:
    """How a checkpoint stores a weight that it does not hold plainly. The arrays decide; the config breaks ties.

    `arrays` are those that no weight has claimed yet. `header_of` knows the others too.
    """
    declared = {kind for kind in registry.QUANTISATIONS if kind.declared_by(config)}
    kinds = sorted(registry.QUANTISATIONS, key=lambda kind: kind not in declared)
    configured = functools.cache(lambda kind: kind.from_config(config))

    def dtype_of(key: str) -> str | None:
        return arrays[key].dtype if key in arrays else None

    def lacking(kind: type[Encoding], key: str) -> list[Component]:
        return [part for part in kind.components if dtype_of(part.key(key)) not in part.dtypes]

    def recognise(weight: Entry) -> Encoding | None:
        key = weight.key
        # The encodings whose codes are there, and those of them that have their other arrays too.
        begun = [kind for kind in kinds if kind.holds(key, dtype_of)] if len(weight.shape) == 2 else []
        complete = [kind for kind in begun if not lacking(kind, key)]
        for kind in complete:
            encoding: Encoding | None = configured(kind).among(key, header_of)
            if encoding:
                headers = [arrays[part.key(key)] for part in kind.components]
                shape = weight.stored_shape if weight.heights else weight.shape
                encoding = encoding.as_stored(shape, [(header.dtype, header.shape) for header in headers])
                _require_known_scales(weight, encoding, arrays, where)
                return encoding
        if complete:
            raise UndecodableError(f"{key!r} in {where} has scales in a layout of their own")
        if begun and dtype_of(f"{key}_amax"):
            raise UndecodableError(f"{key!r} in {where} has its outer scale as a largest value and a divisor")
        likeliest = next((kind for kind in begun if kind in declared or not kind.families), None)
        if likeliest:
            missing = lacking(likeliest, key)[0]
            raise InputError(
                f"{key!r} in {where} is {likeliest.title}, but has no {missing.key(key)!r} in {missing.dtypes[0]}. "
                "Copy the whole model."
            )
        if dtype := dtype_of(key):
            raise UndecodableError(f"{key!r} in {where} has the type {dtype}")
        return None

    return recognise


def _require_known_scales(weight: Entry, encoding: Encoding, arrays: Mapping[str, ArrayHeader], where: str) -> None:
    """Codes of the right shape show that the config is the model's, so scales of another are in an unknown layout."""
    codes, *others = components(weight, encoding)
    if arrays[codes.key].shape != codes.stored_shape:
        return
    for entry in others:
        shape = arrays[entry.key].shape
        if shape != entry.stored_shape:
            raise UndecodableError(
                f"{entry.key!r} in {where} has the shape {list(shape)}, where {encoding.title} has "
                f"{list(entry.stored_shape)}. That is another layout of scales"
            )


def never_alike(config: Config) -> tuple[str, ...]:
    """The endings of the keys whose encoding must be recognised for each weight, however alike their arrays are."""
    return tuple(ending for kind in registry.QUANTISATIONS if kind.declared_by(config) for ending in kind.key_endings)


def shows_undecodable(key: str) -> bool:
    return bool(_UNDECODABLE.search(key))


def refuse_undecodable(keys: Iterable[str], where: str) -> None:
    for key in keys:
        if match := _UNDECODABLE.search(key):
            what = {"zero_point": "zero points", "g_idx": "activation order"}.get(match[1], "a transform")
            raise UndecodableError(f"{where} is quantised with {what} ({key!r})")


def is_activation_scale(key: str) -> bool:
    return bool(_ACTIVATIONS.search(key))
