"""Recognise the keys of a Megatron state dict, in either format."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from reshard.formats.megatron.params import EMBEDDING, FINAL_NORM, OUTPUT, Param, Params, by_name
from reshard.formats.megatron.tower import VIT, Tower

OLD_MTP_MODULE, NEW_MTP_MODULE = "transformer_layer", "mtp_model_layer"
_LAYER = re.compile(r"(decoder|mtp)\.layers\.(?:(\d{1,6})\.)?(transformer_layer\.|mtp_model_layer\.)?(.+)")


class LayerKey(NamedTuple):
    mtp: bool
    number: int | None  # None when the layers are stacked
    inner: bool  # in an MTP layer: whether it belongs to the transformer layer inside
    rest: str


def layer_key(key: str) -> LayerKey | None:
    found = _LAYER.fullmatch(key)
    if not found:
        return None
    return LayerKey(found[1] == "mtp", int(found[2]) if found[2] else None, bool(found[3]), found[4])


def mtp_name_warning(module: str) -> str:
    suited, other = (
        ("0.16 and older", NEW_MTP_MODULE) if module == OLD_MTP_MODULE else ("0.17 and newer", OLD_MTP_MODULE)
    )
    return (
        f"These rank files name the MTP layer as megatron-core {suited} do. Other releases would skip its weights "
        f"with only a printed note: for them, convert with --mtp-module {other}."
    )


def count_mtp_layers(keys: Iterable[str]) -> int:
    return len({key.split(".")[2] for key in keys if key.startswith("mtp.layers.")})


class TowerLookup:
    def __init__(self, tower: Tower) -> None:
        self._layers, self._single, self._per_layer = tower.layers, by_name(tower.single), by_name(tower.per_layer)

    def find(self, key: str) -> tuple[Param, str, tuple[int, ...]] | None:
        """The parameter, the prefix of its logical tensors, and its stacked axes."""
        if key in self._single:
            return self._single[key], "", ()
        parsed = layer_key(key.removeprefix(VIT))
        if parsed is None or parsed.rest not in self._per_layer or (parsed.number or 0) >= self._layers:
            return None
        if parsed.number is None:
            return self._per_layer[parsed.rest], "vision.layers.{}.", (self._layers,)
        return self._per_layer[parsed.rest], f"vision.layers.{parsed.number}.", ()


def names_for_messages(params: Params) -> Callable[[str], str]:
    """From a logical tensor to the Megatron parameter that holds it."""

    def name(tensor: str) -> str:
        words, arch = tensor.split(".", 2), params.arch
        if words[0] in ("vision", "projector"):
            held = (
                (prefix + p.name, logical + s.tensor)
                for prefix, p, logical in Tower(arch).parameters()
                for s in p.strips
            )
            return next(key for key, logical in held if logical == tensor)
        if len(words) == 1:
            return {"embed": EMBEDDING, "head": OUTPUT}.get(tensor, FINAL_NORM)
        layer, rest = int(words[1]), words[2]
        where = f"decoder.layers.{layer}." if layer < arch.layers else f"mtp.layers.{layer - arch.layers}."
        listed = params.layer(layer) + params.mtp
        if rest.startswith("experts."):
            _, expert, rest = rest.split(".", 2)
            where, listed = f"{where}mlp.experts.{expert}.", params.expert
        return where + next(param.name for param in listed if any(strip.tensor == rest for strip in param.strips))

    return name
