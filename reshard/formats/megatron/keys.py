"""Recognise the keys of a Megatron state dict, in either format."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from reshard.blocks.megatron import kinds
from reshard.blocks.saved_args import LETTERS
from reshard.formats.megatron.params import (
    EMBEDDING,
    EXPERTS,
    NEW_MTP_MODULE,
    OLD_MTP_MODULE,
    OUTPUT,
    Params,
    Site,
)
from reshard.formats.megatron.towers.tower import Tower

_NUMBER = r"(\d{1,6})\."
_LAYER = re.compile(
    rf"(decoder|mtp)\.layers\.(?:{_NUMBER})?(({OLD_MTP_MODULE}|{NEW_MTP_MODULE})\.(?:layers\.{_NUMBER})?)?(.+)"
)


class LayerKey(NamedTuple):
    mtp: bool
    number: int | None  # None when the layers are stacked
    inner: int  # in an MTP layer: which of the layers inside it belongs to, from 1
    rest: str

    def site(self, params: Params, number: int | None = None) -> Site | None:
        """`number` is a decoder layer's in the whole model, where the key counts within a stage."""
        if self.mtp:
            sites = params.mtp[self.number] if self.number in range(len(params.mtp)) else []  # type: ignore[index]
            return sites[self.inner] if self.inner < len(sites) else None
        number = self.number if number is None else number
        return params.decoder[number] if number is not None and number < len(params.decoder) else None


def layer_key(key: str) -> LayerKey | None:
    found = _LAYER.fullmatch(key)
    if not found or (found[3] and found[1] != "mtp"):
        return None
    inner = bool(found[3]) + int(found[5] or 0)
    return LayerKey(found[1] == "mtp", int(found[2]) if found[2] else None, inner, found[6])


def is_hybrid(keys: Iterable[str], args: Mapping[str, Any]) -> bool:
    return bool(args.get(LETTERS)) or any(key.startswith("decoder.final_norm.") for key in keys)


def fields_in_keys(keys: Collection[str]) -> dict[str, Any]:
    """The fields of Arch that a checkpoint's keys show, and its args do not."""
    fields: dict[str, Any] = {}
    for kind in kinds():
        fields.update(kind.from_keys(keys))
    return fields


def count_mtp_layers(keys: Iterable[str]) -> int:
    return len({key.split(".")[2] for key in keys if key.startswith("mtp.layers.")})


def names_for_messages(params: Params) -> Callable[[str], str]:
    """From a logical tensor to the Megatron parameter that holds it."""

    def name(tensor: str) -> str:
        held = [*Tower(params).parameters(), *(("", param, "") for param in params.first + params.final)]
        for prefix, site in params.sites():
            if tensor.startswith(site.logical):
                held += [(prefix, param, site.logical) for param in site.held.params]
                if expert := re.match(rf"{re.escape(site.logical)}experts\.(\d+)\.", tensor):
                    held += [(f"{prefix}{EXPERTS}{expert[1]}.", param, expert[0]) for param in site.held.expert]
        keys = (at + p.name for at, p, logical in held for strip in p.strips if logical + strip.tensor == tensor)
        return next(keys, {"embed": EMBEDDING, "head": OUTPUT}.get(tensor, tensor))

    return name
