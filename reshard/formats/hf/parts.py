"""Parts of a Hugging Face checkpoint that no block knows, such as a drafter. They go by their keys, to this format.

A part is copied only beside a model that is whole without it, and only if it cannot be that model's own weight under
a wrong name.
"""

import dataclasses
import difflib
from collections.abc import Callable, Collection, Container

from reshard.checkpoint.checkpoint import Checkpoint, Description, Limit
from reshard.checkpoint.inventory import ShapeError, UnknownKeysError
from reshard.checkpoint.unknown_keys import ADAPTER_KEY
from reshard.containers.sharded import Arrays
from reshard.dtypes import PLAIN_FLOATS, SIZE
from reshard.errors import InputError, some
from reshard.formats.hf import keyed
from reshard.formats.hf.files import FORMAT
from reshard.formats.hf.in_memory import state_dict
from reshard.formats.hf.keys import entries, other_entries
from reshard.formats.hf.mtp_keys import layer_modules, layer_pattern, mtp_keys
from reshard.model import Keyed

_MISSPELT = 0.8  # difflib's ratio, from which a module's name is taken for a known one's


def with_parts(
    model: Description, arrays: Arrays, index: Callable[[Arrays], Checkpoint], saved_keys: Container[str] = ()
) -> Checkpoint:
    """The checkpoint that `index` makes of the model's arrays, with any parts beside them.

    Apart from MTP layers, a part must be among `saved_keys`: those that the source's files have, and the target's will.
    """
    apart: set[str] = set()
    refusals = []
    rest = arrays
    while True:
        try:
            checkpoint = index(rest)
            break
        except (UnknownKeysError, ShapeError) as error:
            part, refusal = _part_behind(error, model, rest, saved_keys)
        apart |= part
        refusals.append(refusal)
        rest = {key: array for key, array in rest.items() if key not in part}
    if not apart:
        return checkpoint
    if mtp_keys(model, arrays) & apart:  # the config goes on counting the MTP layers
        checkpoint.model = checkpoint.model._replace(config=model.config)
    return _carrying(checkpoint, {key: arrays[key] for key in arrays if key in apart}, " ".join(refusals))


def _part_behind(
    error: UnknownKeysError | ShapeError, model: Description, arrays: Arrays, saved_keys: Container[str]
) -> tuple[set[str], str]:
    """The keys of the part that has caused this error, and its refusal by other formats. If none has, it is raised."""
    if isinstance(error, UnknownKeysError) and error.missing:
        raise error
    if any(map(ADAPTER_KEY.search, error.keys)):
        raise error
    of_mtp = mtp_keys(model, arrays)
    if misfits := [key for key in error.keys if key in of_mtp]:
        return of_mtp, (
            f"The MTP layers of this checkpoint are not those that reshard knows of {model.family_name}: see "
            f"{some(misfits)}. Use --mtp drop for the model without them."
        )
    if isinstance(error, ShapeError):
        raise error
    part = _separate_modules(model, arrays, error.keys)
    if not part or not all(key in saved_keys for key in part):
        raise error
    return part, str(error)


def _separate_modules(model: Description, arrays: Arrays, unknown: Collection[str]) -> set[str]:
    """All the keys of the modules that hold the unknown keys. None, if any may be a stray weight of the model."""
    spellings = (*entries(model.family, model.arch), *other_entries(model.family, model.arch), *state_dict(model))
    known = {entry.key for entry in spellings}
    children = _children(known)
    modules = set()
    for key in unknown:
        parent, name = _branch(key, children)
        if not _may_hold_a_part(model, parent, name):
            return set()
        if difflib.get_close_matches(name[:100].lower(), children[parent], 1, _MISSPELT):
            return set()
        modules.add(parent + name)
    part = set()
    for module in modules:
        inside = [key for key in arrays if key == module or key.startswith(f"{module}.")]
        if _are_misplaced(inside, known, arrays):
            return set()
        part.update(inside)
    return part


def _children(keys: Collection[str]) -> dict[str, set[str]]:
    """The names that follow each prefix of these keys."""
    children: dict[str, set[str]] = {}
    for key in keys:
        prefix = ""
        for name in key.split("."):
            children.setdefault(prefix, set()).add(name)
            prefix += f"{name}."
    return children


def _branch(key: str, children: Container[str]) -> tuple[str, str]:
    """The longest prefix that a key shares with the model's, and the name that follows it."""
    prefix = ""
    *modules, last = key.split(".")
    for name in modules:
        if f"{prefix}{name}." not in children:
            return prefix, name
        prefix += f"{name}."
    return prefix, last


def _may_hold_a_part(model: Description, parent: str, name: str) -> bool:
    """A part lies beside the model, its decoder or a layer's blocks, and is no block that the family has elsewhere."""
    if name.isdigit() or name in layer_modules(model.family):
        return False
    for prefixes in model.family.prefixes:
        layer = layer_pattern(prefixes).fullmatch(parent + name)
        if layer or prefixes.body.startswith(parent):
            return True
    return False


def _are_misplaced(keys: Collection[str], known: Collection[str], arrays: Arrays) -> bool:
    """Whether each of a module's arrays has the shape, and the last names, of one of the model's."""
    shapes: dict[tuple[str, ...], set[tuple[int, ...]]] = {}
    for key in known:
        if key in arrays:
            shapes.setdefault(_last_names(key), set()).add(arrays[key].shape)
    return all(arrays[key].shape in shapes.get(_last_names(key), ()) for key in keys)


def _last_names(key: str) -> tuple[str, ...]:
    return tuple(key.split(".")[-2:])


def _carrying(checkpoint: Checkpoint, part: Arrays, refusal: str) -> Checkpoint:
    model = checkpoint.model
    formats = Limit([FORMAT], f"{refusal} Only --to {FORMAT} copies such a part, by its keys.")
    is_plain = all(array.dtype in (*PLAIN_FLOATS, "int64", "bool") for array in part.values())
    alone = keyed.read(checkpoint.store, part, {} if is_plain else model.config, model.side_files, formats)
    if not checkpoint.tensors.keys().isdisjoint(alone.tensors):
        raise InputError(refusal)
    dtypes = alone.model.dtypes
    if dtypes and "bf16" in dtypes.allowed:
        dtypes = dtypes._replace(reason=f"{refusal} reshard does not know which weights of such a part to quantise.")
    widest = SIZE[checkpoint.main_dtype]
    carried = tuple(_keeping_its_width(one, part, widest) for one in alone.model.arch.keyed)
    warning = f"reshard does not know {some(part)}. A Hugging Face target has these tensors under the same keys."
    model = model._replace(
        arch=dataclasses.replace(model.arch, keyed=carried),
        formats=formats,
        dtypes=dtypes,
        warnings=(*model.warnings, warning),
    )
    return dataclasses.replace(checkpoint, model=model, tensors={**checkpoint.tensors, **alone.tensors})


def _keeping_its_width(tensor: Keyed, part: Arrays, widest: int) -> Keyed:
    """One that is wider than the model's weights was kept so on purpose, and is never cast."""
    array = part.get(tensor.key)
    if array is not None and array.dtype in PLAIN_FLOATS and SIZE[array.dtype] > widest:
        return tensor._replace(verbatim=True)
    return tensor
