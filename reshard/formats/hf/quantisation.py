"""The arrays that hold a quantised weight under Hugging Face's keys. reshard/encodings says what each form is."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from reshard.encodings import registry
from reshard.encodings.base import Config, Encoding
from reshard.errors import InputError
from reshard.formats.hf.keys import Entry
from reshard.model import Shape

_UNDECODABLE = re.compile(r"[._](zero_point|g_idx|pre_quant_scale)$")
_ACTIVATIONS = re.compile(r"\.(input|input_global|output|activation|[qkv]|kv|prob)_scale$")


class Array(Protocol):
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
    shared = fused and len(fused.parts) > 1 and encoding.block_rows > 1
    askew = fused and fused.transposed and not encoding.symmetric
    if fused and (askew or (shared and (fused.interleaved or weight.shape[0] % encoding.block_rows))):
        raise InputError(f"In {encoding.title}, the blocks of {weight.key} straddle its parts. Save them one by one.")
    held = []
    for (suffix, key, _, group), shape in zip(encoding.components, encoding.shapes(weight.shape), strict=True):
        if not suffix and shape == weight.shape and fused is weight.fused:
            held.append(weight)
            continue
        members = [tuple(name + suffix for name in names) for names in weight.members]
        entry = weight._replace(key=key(weight.key), members=members, shape=shape, fused=fused, stored=None)
        if group:
            *outer, columns = entry.stored_shape
            entry = entry._replace(stored=(*outer, columns // group, group))
        held.append(entry)
    return held


class Held(NamedTuple):
    """One array of a weight, as all weights of its shape and form have it."""

    suffix: str
    key: Callable[[str], str]
    dtype: str
    stored_shape: Shape
    shape: Shape


def pattern(weight: Entry, encoding: Encoding | None, dtypes: Iterable[str]) -> list[Held]:
    parts = zip(
        encoding.components if encoding else Encoding.components, components(weight, encoding), dtypes, strict=True
    )
    return [Held(part.suffix, part.key, dtype, entry.stored_shape, entry.shape) for part, entry, dtype in parts]


def recogniser(config: Config, arrays: Mapping[str, Array], where: str) -> Callable[[Entry], Encoding | None]:
    """How a checkpoint stores a weight that it does not hold plainly. The arrays decide; the config breaks ties."""
    kinds = sorted(registry.QUANTISATIONS, key=lambda kind: not kind.declared_by(config))
    settled = functools.cache(lambda kind: kind.from_config(config))

    def dtype_of(key: str) -> str | None:
        return arrays[key].dtype if key in arrays else None

    def recognise(weight: Entry) -> Encoding | None:
        begun = [kind for kind in kinds if kind.holds(weight.key, dtype_of)] if len(weight.shape) == 2 else []
        lacking = {
            kind: [part for part in kind.components if dtype_of(part.key(weight.key)) not in part.dtypes]
            for kind in begun
        }
        for kind in (kind for kind in begun if not lacking[kind]):
            found = [arrays[part.key(weight.key)] for part in kind.components]
            fitted: Encoding = settled(kind).as_stored(weight.shape, [(array.dtype, array.shape) for array in found])
            return fitted
        if begun:
            kind = next((kind for kind in begun if kind.declared_by(config) or not kind.families), begun[0])
            raise InputError(
                f"{weight.key!r} in {where} is {kind.title}, but has no {lacking[kind][0].key(weight.key)!r} in "
                f"{lacking[kind][0].dtypes[0]}. Copy the whole model."
            )
        if dtype := dtype_of(weight.key):
            raise InputError(f"{weight.key!r} in {where} has the type {dtype}. Convert an unquantised release.")
        return None

    return recognise


def refuse_undecodable(keys: Iterable[str], where: str) -> None:
    for key in keys:
        if found := _UNDECODABLE.search(key):
            what = {"zero_point": "zero points", "g_idx": "activation order"}.get(found[1], "a transform")
            raise InputError(
                f"{where} is quantised with {what} ({key!r}), which reshard cannot decode. Convert the model's "
                "unquantised release instead."
            )


def is_activation_scale(key: str) -> bool:
    return bool(_ACTIVATIONS.search(key))
