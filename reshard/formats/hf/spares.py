"""Tensors that a release has and its model never reads, so that a fine-tuned model may lack them."""

import functools

from reshard.checkpoint.checkpoint import Description
from reshard.containers.sharded import Arrays
from reshard.families.family import Prefixes
from reshard.formats.hf.keys import layer_entries
from reshard.model import weights


def with_spares(model: Description, arrays: Arrays) -> Arrays:
    """The arrays, and for each such tensor that they lack, those of the tensor that the model reads in its place."""
    spares = {name: weight.spare_of for name, weight in weights(model.arch).items() if weight.spare_of}
    if not spares:
        return arrays
    completed = dict(arrays)
    for prefixes in model.family.prefixes:
        module_of = functools.partial(_module, model, prefixes)
        for spare, used in spares.items():
            if not _under(module_of(spare), arrays):
                found = _under(module_of(used), arrays)
                completed |= {module_of(spare) + rest: array for rest, array in found.items()}
    return completed


def _module(model: Description, prefixes: Prefixes, name: str) -> str:
    """What the keys of a layer's weight, and of any scales of it, start with."""
    layer = int(name.split(".")[1])
    entries = layer_entries(model.family.names, prefixes, model.arch, layer)
    return next(entry.key for entry in entries if entry.members == [(name,)]).removesuffix("weight")


def _under(module: str, arrays: Arrays) -> Arrays:
    return {key.removeprefix(module): array for key, array in arrays.items() if key.startswith(module)}
