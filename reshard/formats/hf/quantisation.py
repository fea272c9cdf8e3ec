"""The arrays that hold a quantised weight under Hugging Face's keys. reshard/encodings says what each form is."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from reshard.encodings import registry
from reshard.encodings.base import Config, Encoding
from reshard.errors import InputError
from reshard.formats.checkpoint import Description
from reshard.formats.hf.entries import Entry, entries, other_entries
from reshard.model import Shape


def components(weight: Entry, encoding: Encoding | None) -> list[Entry]:
    """The entries of a weight that is stored in this encoding."""
    if encoding is None:
        return [weight]
    fused = weight.fused
    if fused and encoding.upright:
        fused = fused._replace(transposed=False)
    shared = fused and len(fused.parts) > 1 and encoding.block_rows > 1
    if fused and (fused.transposed or (shared and (fused.interleaved or weight.shape[0] % encoding.block_rows))):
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


def recogniser(config: Config, dtype_of: Callable[[str], str | None], where: str) -> Callable[[Entry], Encoding | None]:
    """How a checkpoint stores a weight that it does not hold plainly. The arrays decide; the config breaks ties."""
    kinds = sorted(registry.QUANTISATIONS, key=lambda kind: not kind.declared_by(config))
    settled = functools.cache(lambda number: kinds[number].from_config(config))

    def recognise(weight: Entry) -> Encoding | None:
        for number, kind in enumerate(kinds if len(weight.shape) == 2 else ()):
            if kind.holds(weight.key, dtype_of):
                for _, key, dtypes, _ in kind.components:
                    if dtype_of(key(weight.key)) not in dtypes:
                        raise InputError(
                            f"{weight.key!r} in {where} is {kind.title}, but has no {key(weight.key)!r} in "
                            f"{dtypes[0]}. Copy the whole model."
                        )
                return settled(number)
        if dtype := dtype_of(weight.key):
            raise InputError(f"{weight.key!r} in {where} has the type {dtype}. Convert an unquantised release.")
        return None

    return recognise


def declare(model: Description, encoding: Encoding, quantised: Collection[str]) -> dict[str, Any]:
    family, arch = model.family, model.arch
    # A tied head has no array, but is a module. Its key is the first other one that the embedding has.
    heads = (entry.key.split(".")[-2] for entry in other_entries(family, arch) if entry.members == [("embed",)])
    plain = [next(heads)] if arch.tied else []
    for entry in entries(family, arch):
        if entry.fused and not entry.stored:
            raise InputError(
                f"{family.model_type} stores its experts fused, and has no {encoding.title} release to follow. "
                "Use another --dtype."
            )
        if len(entry.shape) == 2 and entry.members[0][0] not in quantised:
            plain.append(entry.key)
    return encoding.to_config([key.removesuffix(".weight") for key in plain])
