"""Look a model's modules and parameters up in the rows of `kinds` and the tables of `axes`.

A module or a parameter that has no row is refused by name.
"""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal

from reshard.errors import InputError
from reshard.forward.arguments import Args
from reshard.forward.modules.axes import OUTER, TOWERS, Sharding
from reshard.forward.modules.kinds import FAR, KINDS, REACH, Kind

Framework = Literal["transformers", "megatron"]


def _modules_of_a_layer() -> list[str]:
    """The result's names in the order of KINDS, each module after the parts that any of its kinds has."""
    parts: dict[str, list[str]] = {}
    for kind in KINDS:
        if kind.module:
            parts.setdefault(kind.module, []).extend([*kind.inner, *kind.parts])
    names = []
    for module, its_parts in parts.items():
        names += [*its_parts, module]
    return list(dict.fromkeys(names))


def _fused_norms() -> dict[str, str]:
    """By the local spec's name for a norm's weight or bias, Transformer Engine's."""
    names = {}
    for kind in KINDS:
        for local, fused in kind.fused_norms.items():
            names[local] = fused
            names[local.removesuffix("weight") + "bias"] = fused.removesuffix("weight") + "bias"
    return names


MODULES = (
    "patch_embedding",
    "embedding",
    *_modules_of_a_layer(),
    "deepstack",
    "projector",
    "final_norm",
    "output",
    "score",
)
PARTS = {FAR, REACH, *(part for kind in KINDS for part in kind.parts)}
IN_FP32 = ("expert_bias", "score_correction_bias", "tid2eid")  # whatever the precision of the rest
FUSED_NORMS = _fused_norms()
FUSABLE = {kind.module for kind in KINDS if any(f"{name}.weight" in FUSED_NORMS for name in kind.megatron)}


def kinds_used(args: Args) -> list[Kind]:
    return [kind for kind in KINDS if kind.used(args)]


def children(layer: Any, framework: Framework) -> dict[str, Kind]:
    """By path, the row of each module of a layer that has weights. A fused norm leaves one that has none."""
    for name, _ in layer.named_parameters(recurse=False):
        raise unknown(f"the parameter {name!r} of {type(layer).__name__}")
    rows = {}
    candidates = {}
    for name, child in layer.named_children():
        if name == "inner_layer":  # hyper-connections wrap it
            rows = {f"{name}.{path}": kind for path, kind in children(child, framework).items()}
        elif next(child.parameters(), None) is not None:
            candidates[name] = [kind for kind in KINDS if _describes(kind, name, type(child), framework)]
            if not candidates[name]:
                raise unknown(f"the module {name!r} ({type(child).__name__}) of {type(layer).__name__}")
    present = {kind.module for kind in rows.values()}
    present |= {_usual(kinds).module for kinds in candidates.values()}
    for name, kinds in candidates.items():
        rows[name] = next((kind for kind in kinds if kind.beside and kind.beside in present), _usual(kinds))
    return rows


def _usual(kinds: list[Kind]) -> Kind:
    """Of the rows that describe one module, that which holds whatever else the layer has."""
    return next((kind for kind in kinds if not kind.beside), kinds[0])


def _describes(kind: Kind, attribute: str, module_class: type, framework: Framework) -> bool:
    """Whether this row is for a module of this class, under this attribute of a layer."""
    if framework == "megatron":
        bases = [base.__name__ for base in module_class.__mro__]
        return attribute in kind.megatron and kind.megatron_class in bases
    return attribute in kind.transformers and re.search(kind.transformers_class, module_class.__name__) is not None


def layer_sharding(name: str, kinds: Mapping[str, Kind]) -> Sharding:
    """How TP cuts a parameter of a Megatron layer, whose children are of these kinds."""
    name = _norm_bias_as_weight(name)
    for path, kind in kinds.items():
        leaf = name.removeprefix(f"{path}.")
        if leaf != name and leaf in kind.parameters:
            return kind.parameters[leaf]
    raise _unknown_axis(name)


def outer_sharding(name: str) -> Sharding:
    """How TP cuts a parameter of Megatron's language model that is in no layer."""
    return _first_fitting(_norm_bias_as_weight(name), OUTER)


def tower_sharding(name: str) -> Sharding:
    """How TP cuts a parameter of a tower or a projector that is made of Megatron's layers."""
    return _first_fitting(name, TOWERS)


def _norm_bias_as_weight(name: str) -> str:
    """A LayerNorm's bias lies as its weight does, so the rows list only the weight."""
    return re.sub(r"(norm[._])bias$", r"\1weight", name)


def _first_fitting(name: str, patterns: Mapping[str, Sharding]) -> Sharding:
    for pattern, sharding in patterns.items():
        if fnmatchcase(name, pattern):
            return sharding
    raise _unknown_axis(name)


def _unknown_axis(name: str) -> InputError:
    return unknown(f"the tensor-parallel axis of Megatron's {name!r}")


def unknown(what: str) -> InputError:
    return InputError(f"The forward check does not know {what}, so it cannot prove this model. Use --verify bytes.")
