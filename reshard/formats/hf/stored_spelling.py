"""Find which of its family's spellings a checkpoint has."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Description
from reshard.containers.sharded import Arrays
from reshard.families.family import Family, Fused, Names, Prefixes
from reshard.formats.hf.entry import Entry
from reshard.formats.hf.keys import MTP_COPIES, layer_entries, mtp_copies
from reshard.model import Arch


def oriented(model: Description, arrays: Arrays) -> Family:
    """Where a family has one key for fused experts and for their transpose, the spelling that fits both arrays.

    gate_up and down cannot both be square, so at most one fits.
    """
    family = model.family
    arch = model.arch
    if not arch.moe_layers:
        return family
    for names, prefixes in itertools.product(family.other_names, family.prefixes):
        fused = [entry for entry in layer_entries(names, prefixes, arch, arch.moe_layers[0]) if entry.fused]
        if fused and all(entry.key in arrays and arrays[entry.key].shape == entry.stored_shape for entry in fused):
            turned = {name: key for name, key in names.items() if isinstance(family.names[name], Fused)}
            other_names = (*family.other_names, family.names)
            return dataclasses.replace(family, names={**family.names, **turned}, other_names=other_names)
    return family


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
            if self.has(mtp_copies(copy, self.prefixes, self.arch, self.arch.layers)):
                copies.update(copy)
        return copies


def _without_copies(names: Names) -> Names:
    return {name: key for name, key in names.items() if name not in MTP_COPIES}


def _is_turned(one: object, other: object) -> bool:
    """Whether they are one key in two orientations, which keys alone cannot choose between."""
    return isinstance(one, Fused) and isinstance(other, Fused) and one.key == other.key
