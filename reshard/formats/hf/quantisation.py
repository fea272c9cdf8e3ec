"""The arrays that hold a quantised weight under Hugging Face's keys. reshard/encodings says what each form is."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from reshard.encodings import registry
from reshard.encodings.base import Component, Config, Encoding
from reshard.errors import InputError
from reshard.families.family import Fused
from reshard.formats.hf.keys import Entry
from reshard.model import Shape

_UNDECODABLE = re.compile(r"[._](zero_point|g_idx|pre_quant_scale)$")
_ACTIVATIONS = re.compile(r"\.(input|input_global|output|activation|[qkv]|kv|prob)_scale$")


class ArrayHeader(Protocol):
    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> Shape: ...


def components(weight: Entry, encoding: Encoding | None) -> list[Entry]:
    """The entries of a weight that is stored in this encoding."""
    if encoding is None:
        return [weight]
    fused = weight.fused
    if fused and encoding.upright:
        fused = fused._replace(transposed=False)
    if fused and _blocks_straddle(weight, fused, encoding):
        raise InputError(f"In {encoding.title}, the blocks of {weight.key} straddle its parts. Save them one by one.")
    entries = []
    for component, shape in zip(encoding.components, encoding.shapes(weight.shape), strict=True):
        if not component.suffix and shape == weight.shape and fused is weight.fused:
            entries.append(weight)
            continue
        members = [tuple(name + component.suffix for name in names) for names in weight.members]
        entry = weight._replace(key=component.key(weight.key), members=members, shape=shape, fused=fused, stored=None)
        if component.group:
            *outer, columns = entry.stored_shape
            entry = entry._replace(stored=(*outer, columns // component.group, component.group))
        entries.append(entry)
    return entries


def _blocks_straddle(weight: Entry, fused: Fused, encoding: Encoding) -> bool:
    """Whether the blocks of a fused array are other than those of the matrices in it."""
    if fused.transposed and not encoding.symmetric:
        return True
    if len(fused.parts) == 1 or encoding.block_rows == 1:
        return False
    return fused.interleaved or weight.shape[0] % encoding.block_rows != 0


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


def recogniser(config: Config, arrays: Mapping[str, ArrayHeader], where: str) -> Callable[[Entry], Encoding | None]:
    """How a checkpoint stores a weight that it does not hold plainly. The arrays decide; the config breaks ties."""
    kinds = sorted(registry.QUANTISATIONS, key=lambda kind: not kind.declared_by(config))
    configured = functools.cache(lambda kind: kind.from_config(config))

    def dtype_of(key: str) -> str | None:
        return arrays[key].dtype if key in arrays else None

    def lacking(kind: type[Encoding], key: str) -> list[Component]:
        return [part for part in kind.components if dtype_of(part.key(key)) not in part.dtypes]

    def recognise(weight: Entry) -> Encoding | None:
        key = weight.key
        begun = [kind for kind in kinds if kind.holds(key, dtype_of)] if len(weight.shape) == 2 else []
        for kind in begun:
            if not lacking(kind, key):
                headers = [arrays[part.key(key)] for part in kind.components]
                encoding: Encoding = configured(kind)
                return encoding.as_stored(weight.shape, [(header.dtype, header.shape) for header in headers])
        if begun:
            likeliest = next((kind for kind in begun if kind.declared_by(config) or not kind.families), begun[0])
            missing = lacking(likeliest, key)[0]
            raise InputError(
                f"{key!r} in {where} is {likeliest.title}, but has no {missing.key(key)!r} in {missing.dtypes[0]}. "
                "Copy the whole model."
            )
        if dtype := dtype_of(key):
            raise InputError(f"{key!r} in {where} has the type {dtype}. Convert an unquantised release.")
        return None

    return recognise


def refuse_undecodable(keys: Iterable[str], where: str) -> None:
    for key in keys:
        if match := _UNDECODABLE.search(key):
            what = {"zero_point": "zero points", "g_idx": "activation order"}.get(match[1], "a transform")
            raise InputError(
                f"{where} is quantised with {what} ({key!r}), which reshard cannot decode. Convert the model's "
                "unquantised release instead."
            )


def is_activation_scale(key: str) -> bool:
    return bool(_ACTIVATIONS.search(key))
