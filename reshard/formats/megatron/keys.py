"""Recognise the keys of a Megatron state dict, in either format."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from reshard.blocks.megatron import kinds
from reshard.blocks.saved_args import LETTERS
from reshard.formats.megatron.params import (
    EMBEDDING,
    EXPERTS,
    NEW_MTP_MODULE,
    OLD_MTP_MODULE,
    OUTPUT,
    Param,
    Params,
    Site,
)
from reshard.formats.megatron.towers.tower import Tower

_LAYER = re.compile(
    r"(?P<stack>decoder|mtp)\.layers\.(?:(?P<number>\d{1,6})\.)?"
    rf"(?P<inside>(?:{OLD_MTP_MODULE}|{NEW_MTP_MODULE})\.(?:layers\.(?P<inner>\d{{1,6}})\.)?)?(?P<rest>.+)"
)


class LayerKey(NamedTuple):
    mtp: bool
    number: int | None  # None when the layers are stacked
    inner: int  # in an MTP layer: which of the layers inside it belongs to, from 1
    rest: str

    def site(self, params: Params, number: int | None = None) -> Site | None:
        """The layer that the key is of. `number` is a decoder layer's, where the key counts within a stage."""
        if self.mtp:
            if self.number is None or self.number >= len(params.mtp):
                return None
            sites = params.mtp[self.number]
            return sites[self.inner] if self.inner < len(sites) else None
        if number is None:
            number = self.number
        if number is None or number >= len(params.decoder):
            return None
        return params.decoder[number]


def layer_key(key: str) -> LayerKey | None:
    """The parts of a key, or None if it is of no layer."""
    match = _LAYER.fullmatch(key)
    if match is None:
        return None
    mtp = match["stack"] == "mtp"
    number = int(match["number"]) if match["number"] else None
    if not match["inside"]:
        return LayerKey(mtp, number, 0, match["rest"])
    if not mtp:
        return None
    return LayerKey(mtp, number, 1 + int(match["inner"] or 0), match["rest"])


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


def megatron_name(params: Params, tensor: str) -> str:
    """For a message: the Megatron parameter that holds a logical tensor."""
    for prefix, param, logical in _possible_holders(params, tensor):
        if any(logical + strip.tensor == tensor for strip in param.strips):
            return prefix + param.name
    return {"embed": EMBEDDING, "head": OUTPUT}.get(tensor, tensor)


def _possible_holders(params: Params, tensor: str) -> Iterator[tuple[str, Param, str]]:
    """Each parameter, between the prefix of its key and that of its logical tensors."""
    yield from Tower(params).parameters()
    for param in params.first + params.final:
        yield "", param, ""
    for prefix, site in params.sites():
        if not tensor.startswith(site.logical):
            continue
        for param in site.module.params:
            yield prefix, param, site.logical
        if expert := re.match(rf"{re.escape(site.logical)}experts\.(\d+)\.", tensor):
            for param in site.module.expert:
                yield f"{prefix}{EXPERTS}{expert[1]}.", param, expert[0]
