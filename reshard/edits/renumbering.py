"""Give a checkpoint's layers new numbers: in its tensors, and in its quantisation's lists of modules."""

import dataclasses
import itertools
import re
from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.config import QUANTISATION, ModelConfig
from reshard.edits.common import Config, with_document
from reshard.edits.selection import TensorSelection, selected
from reshard.encodings.modelopt import SIDE_FILE
from reshard.errors import InputError

Numbers = Mapping[int, int]  # from a layer's old number to its new one. A layer that is absent is left out

# These have layers of their own, which keep their numbers.
_OTHER_STACK = re.compile(r"visi|visual|audio|projector|mtp\\?\.(layers|[0-9])")
# In a logical name, a Hugging Face key or a pattern for one.
_LAYER = re.compile(r"(?P<before>.*?\blayers\\?\.)(?P<after>.*)", re.DOTALL)
_ONE_LAYER = re.compile(r"(?P<number>[0-9]{1,18})(?P<rest>(\\?\.|\$|$).*)", re.DOTALL)
_EVERY_LAYER = re.compile(r"\(?(\.?\*|\.\+|\\d[+*]|\[0-9\][+*]|\[\^\\?\.\]\+)|$")
_FIRST_DIGITS = re.compile(r"([0-9]+)\*")  # ModelOpt's way to name a whole layer
_SOME_NUMBER = re.compile(r"(?<!experts\.)(?<!experts\\\.)(?<![\w-])[0-9]+\b(?!-9)")


def with_like_cut_alike(source: Checkpoint) -> Checkpoint:
    """The source, whose --like has only the layers that it has itself, under the same numbers."""
    open_like = source.like
    if open_like is None:
        return source

    def cut() -> Checkpoint | None:
        like = open_like()
        if like is None:
            return None
        if kept := source.edits.get("layers"):
            numbers = {old: new for new, old in enumerate(kept)}
            return with_tensors_renumbered(with_lists_renumbered(like, numbers), numbers)
        count = len(source.model.arch.stack)
        if count < len(like.model.arch.stack):  # the source lacks its MTP layers
            return with_tensors_renumbered(like, {number: number for number in range(count)})
        return like

    return dataclasses.replace(source, like=cut)


def with_tensors_renumbered(source: Checkpoint, numbers: Numbers) -> Checkpoint:
    mtp_prefixes = _prefixes_of_lost_mtp_layers(source.model, numbers)

    def name_of(name: str) -> str | None:
        return None if name.startswith(mtp_prefixes) else _renumbered(name, numbers)

    return selected(source, TensorSelection(name_of))


def _prefixes_of_lost_mtp_layers(model: Description, numbers: Numbers) -> tuple[str, ...]:
    """Activation scales go by their keys, in which some families count MTP layers apart."""
    layers = model.arch.layers
    lost = [number for number in range(layers, len(model.arch.stack)) if number not in numbers]
    starts = []
    for prefixes, number in itertools.product(model.family.prefixes, lost):
        if _goes_with_layer(prefixes.mtp_layer, number - layers):
            starts.append(prefixes.before("", number, layers))
        if _goes_with_layer(prefixes.mtp, number - layers):
            starts.append(prefixes.before("mtp.", number, layers))
    return tuple(starts)


def _goes_with_layer(template: str, mtp_layer: int) -> bool:
    """A prefix with no number in it is shared by all MTP layers, so it goes only with the first."""
    return mtp_layer == 0 or "{mtp}" in template or "{layer}" in template


def with_lists_renumbered(source: Checkpoint, numbers: Numbers) -> Checkpoint:
    model = source.model
    config = _config_renumbered(model.config, numbers)
    return dataclasses.replace(source, model=_side_file_renumbered(model, numbers)._replace(config=config))


def _config_renumbered(config: Config, numbers: Numbers) -> Config:
    config = dict(config)
    if QUANTISATION in config:
        config[QUANTISATION] = _settings_renumbered(config[QUANTISATION], numbers)
    if key := ModelConfig(config).language_key:
        config[key] = _config_renumbered(config[key], numbers)
    return config


def _side_file_renumbered(model: Description, numbers: Numbers) -> Description:
    if SIDE_FILE not in model.side_files.with_config(model.config):
        return model
    return with_document(model, SIDE_FILE, _settings_renumbered(model.side_files.document(SIDE_FILE), numbers))


def _settings_renumbered(value: Any, numbers: Numbers) -> Any:
    """Modules are named by the items of a list, or by the keys of an object."""
    if isinstance(value, dict):
        renumbered = {}
        for key, inner in value.items():
            for new_key in _pattern_renumbered(key, numbers):
                renumbered[new_key] = _settings_renumbered(inner, numbers)
        return renumbered
    if not isinstance(value, list):
        return value
    items = []
    for item in value:
        if isinstance(item, str):
            items += _pattern_renumbered(item, numbers)
        else:
            items.append(_settings_renumbered(item, numbers))
    return items


def _pattern_renumbered(pattern: str, numbers: Numbers) -> list[str]:
    """The names or patterns that match the same modules afterwards."""
    if _OTHER_STACK.search(pattern):
        return [pattern]
    is_regex = pattern.startswith("re:")
    match = _LAYER.fullmatch(pattern)
    if match is None:
        if (is_regex or "*" in pattern) and _SOME_NUMBER.search(pattern):
            raise _cannot_renumber(pattern)
        return [pattern]
    after = match["after"]
    if _EVERY_LAYER.match(after):
        return [pattern]
    if _ONE_LAYER.fullmatch(after) and "layers" not in after:
        renumbered = _renumbered(pattern, numbers)
        return [renumbered] if renumbered else []
    digits = _FIRST_DIGITS.fullmatch(after)
    if digits and not is_regex:
        return [f"{match['before']}{new}.*" for old, new in numbers.items() if str(old).startswith(digits[1])]
    raise _cannot_renumber(pattern)


def _cannot_renumber(pattern: str) -> InputError:
    return InputError(
        f"--layers cannot renumber the pattern {pattern[:200]!r} of the quantisation. Convert with --dtype bf16 "
        "first, and cut that with no --dtype like."
    )


def _renumbered(name: str, numbers: Numbers) -> str | None:
    match = _LAYER.fullmatch(name)
    if match is None or _OTHER_STACK.search(name):
        return name
    layer = _ONE_LAYER.fullmatch(match["after"])
    if layer is None:
        return name
    new = numbers.get(int(layer["number"]))
    return None if new is None else f"{match['before']}{new}{layer['rest']}"
