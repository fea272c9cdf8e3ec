"""The tensors that do not take the type of the rest, and the type that a config names."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.dtypes import DTYPES, PLAIN_FLOATS, SIZE
from reshard.encodings.base import QUANTISATION, TEXT, Encoding
from reshard.encodings.minus_one import MinusOne, Shift, minus_one
from reshard.families.precision import always_fp32, sometimes_fp32
from reshard.model import weights
from reshard.ops.base import Op

_LAYER = re.compile(r"^layers\.\d+\.")
_TYPE_KEYS = ("dtype", "torch_dtype")
_FLOAT_NAMES = [prefix + DTYPES[dtype].torch for dtype in PLAIN_FLOATS for prefix in ("", "torch.")]


def kept_in_fp32(source: Checkpoint, cast: str | None, type_of: Callable[[str], str]) -> set[str]:
    """The tensors that this cast must not round. `type_of` gives the type that one would have without it."""
    if cast in (None, "fp32"):
        return set()
    model_type = source.model.family.model_type
    always = _matcher(always_fp32(model_type))
    sometimes = _matcher(sometimes_fp32(model_type))
    is_narrow = functools.cache(lambda: not _is_mostly_fp32(source))
    roles: dict[str, str] = {}
    kept_roles: set[str] = set()
    for name, weight in weights(source.model.arch).items():
        if weight.quantisable or weight.integer or weight.verbatim or name not in source.tensors:
            continue
        role = roles[name] = _LAYER.sub("", name)
        if weight.keeps_precision or always(role) or isinstance(source.encoding(name), MinusOne):
            kept = type_of(name) != cast
        else:
            kept = sometimes(role) and source.tensors[name].dtype == "fp32" and is_narrow()
        if kept:
            kept_roles.add(role)
    # A format may stack a tensor's equals in the other layers, so those get one type.
    return {name for name, role in roles.items() if role in kept_roles}


def _matcher(globs: Iterable[str]) -> Callable[[str], bool]:
    return functools.cache(lambda role: any(fnmatchcase(role, glob) for glob in globs))


def _is_mostly_fp32(source: Checkpoint) -> bool:
    wide = 0
    total = 0
    for name, weight in weights(source.model.arch).items():
        size = math.prod(weight.shape)
        total += size
        if name in source.tensors and source.tensors[name].dtype == "fp32":
            wide += size
    return 2 * wide > total


def shifts(source: Checkpoint, in_target: Collection[str]) -> dict[str, tuple[Op, Op]]:
    """For each norm that only one side stores minus one, that change in its own 16 bits and in fp32.

    `in_target` are those that the target stores so. Empty unless every such norm could stay in 16 bits.
    """
    in_source = {name for name in source.encodings if isinstance(source.encoding(name), MinusOne)}
    pairs: dict[str, tuple[Op, Op]] = {}
    for name in sorted(in_source.symmetric_difference(in_target) & source.tensors.keys()):
        stored = source.copy(name)
        if SIZE[stored.dtype] != 2 or name in source.updates:
            return {}
        by = 1 if name in in_source else -1
        pairs[name] = Shift(stored, by, stored.dtype), Shift(stored, by, "fp32")
    return pairs


def with_exact_shifts(source: Checkpoint, names: Collection[str]) -> Checkpoint:
    """The source, marked so that these norms keep their type."""
    encodings = dict(source.encodings)
    for name in encodings.keys() & names:
        encodings[name] = minus_one(source.tensors[name].dtype)
    return dataclasses.replace(source, encodings=encodings, exact_shifts=frozenset(names))


def stored_in(form: Encoding, source: Checkpoint, name: str, cast: str | None, own: str) -> tuple[Encoding, str]:
    """The encoding and the type of a tensor that the target's format stores in this form. `own` is its values' type."""
    if not isinstance(form, MinusOne):
        return form, cast or own
    unchanged = name not in source.updates and not source.from_master
    if unchanged and name in source.exact_shifts and cast in (None, own):
        return minus_one(None), own
    # Master weights share their weight's encoding, and must not come back narrow.
    returns = unchanged and SIZE[own] == 2 and cast in (None, own) and not source.training
    encoding = minus_one(own if returns else None)
    if unchanged and source.encoding(name) == encoding:
        stored = source.tensors[name].dtype
        if cast in (None, stored):
            return encoding, stored
    return encoding, "fp32"


def would_round(config: Mapping[str, Any], dtype: str) -> bool:
    """Whether transformers would round a language model of this type, by loading it in the one that is named."""
    text = config.get(TEXT)
    parts = [config, text] if isinstance(text, dict) else [config]
    named = [part[key] for part in parts for key in _TYPE_KEYS if part.get(key) in _FLOAT_NAMES]
    exact = (DTYPES[dtype].torch, "float32", "float64")
    return any(name.removeprefix("torch.") not in exact for name in named)


def naming_type(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """The config with this type at its top, and in each of its parts that names one."""
    name = DTYPES[dtype].torch
    keys = [key for key in _TYPE_KEYS if key in config] or ["torch_dtype"]
    return _retyped(config, name) | dict.fromkeys(keys, name)


def _retyped(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    changed = dict(config)
    for key, value in config.items():
        if key in _TYPE_KEYS and value in _FLOAT_NAMES:
            changed[key] = name
        elif isinstance(value, dict) and key != QUANTISATION:
            changed[key] = _retyped(value, name)
    return changed
