"""The tensors that do not take the type of the rest."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.dtypes import SIZE
from reshard.encodings.base import Encoding
from reshard.encodings.minus_one import MinusOne, Shift, minus_one
from reshard.families.precision import always_fp32, sometimes_fp32
from reshard.model import weights
from reshard.ops.base import Op

_LAYER = re.compile(r"^layers\.\d+\.")


def kept_in_fp32(source: Checkpoint, cast: str | None, type_of: Callable[[str], str]) -> set[str]:
    """The tensors that this cast must not round. `type_of` gives the type that one would have without it."""
    if cast in (None, "fp32"):
        return set()
    model_type = source.model.family.model_type
    always = _matcher(always_fp32(model_type))
    sometimes = _matcher(sometimes_fp32(model_type))
    is_narrow = functools.cache(lambda: source.main_dtype != "fp32")
    roles: dict[str, str] = {}
    kept_roles: set[str] = set()
    for name, weight in weights(source.model.arch).items():
        if weight.quantisable or weight.integer or weight.verbatim or name not in source.tensors:
            continue
        role = _LAYER.sub("", name)
        roles[name] = role
        if weight.keeps_precision or always(role) or isinstance(source.tensors[name].encoding, MinusOne):
            kept = type_of(name) != cast
        else:
            kept = sometimes(role) and source.tensors[name].dtype == "fp32" and is_narrow()
        if kept:
            kept_roles.add(role)
    # A format may stack a tensor's equals in the other layers, so those get one type.
    return {name for name, role in roles.items() if role in kept_roles}


def _matcher(globs: Iterable[str]) -> Callable[[str], bool]:
    return functools.cache(lambda role: any(fnmatchcase(role, glob) for glob in globs))


def shifts(source: Checkpoint, in_target: Collection[str]) -> dict[str, tuple[Op, Op]]:
    """For each norm that only one side stores minus one, that change in its own 16 bits and in fp32.

    `in_target` are those that the target stores so. Empty unless every such norm could stay in 16 bits.
    """
    in_source = {name for name, tensor in source.tensors.items() if isinstance(tensor.encoding, MinusOne)}
    pairs: dict[str, tuple[Op, Op]] = {}
    for name in sorted(in_source.symmetric_difference(in_target) & source.tensors.keys()):
        stored = source.copy(name)
        if SIZE[stored.dtype] != 2 or source.tensors[name].updates:
            return {}
        by = 1 if name in in_source else -1
        pairs[name] = Shift(stored, by, stored.dtype), Shift(stored, by, "fp32")
    return pairs


def with_exact_shifts(source: Checkpoint, names: Collection[str]) -> Checkpoint:
    """The source, marked so that these norms keep their type."""
    tensors = dict(source.tensors)
    for name in names:
        if tensors[name].encoding:
            tensors[name] = tensors[name]._replace(encoding=minus_one(tensors[name].dtype))
    return dataclasses.replace(source, tensors=tensors, exact_shifts=frozenset(names))


def stored_in(form: Encoding, source: Checkpoint, name: str, cast: str | None, dtype: str) -> tuple[Encoding, str]:
    """The encoding and the type of a tensor that the target's format stores in this form. `dtype` is its values'."""
    if not isinstance(form, MinusOne):
        return form, cast or dtype
    tensor = source.tensors[name]
    is_unchanged = not tensor.updates and not source.from_master
    is_as_it_was = is_unchanged and cast in (None, dtype)
    if is_as_it_was and name in source.exact_shifts:
        return minus_one(None), dtype
    # Master weights share their weight's encoding, and must not come back narrow.
    comes_back_narrow = is_as_it_was and SIZE[dtype] == 2 and not source.training
    encoding = minus_one(dtype if comes_back_narrow else None)
    if is_unchanged and tensor.encoding == encoding and cast in (None, tensor.dtype):
        return encoding, tensor.dtype
    return encoding, "fp32"
