"""The settings that a Megatron run saved, and that reshard neither maps nor knows to be harmless."""

from collections.abc import Iterator, Mapping
from typing import Any

from reshard.containers.unpickle import fields
from reshard.families import rope
from reshard.formats.megatron.args import known, table, training
from reshard.formats.megatron.args.refused import REFUSED


class _NameList:
    """Lists of names from known.py, where a star stands for any ending."""

    def __init__(self, *lists: str) -> None:
        words = " ".join(lists).split()
        self._whole = frozenset(words)
        self._prefixes = tuple(word[:-1] for word in words if word.endswith("*"))

    def __contains__(self, name: str) -> bool:
        return name in self._whole or name.startswith(self._prefixes)


_MAPPED = _NameList(known.READ_WITHOUT_A_ROW, *REFUSED, *table.ARGUMENTS)
_HARMLESS = _NameList(*known.HARMLESS.values())
_BESIDE = {mark: _NameList(names) for mark, names in known.HARMLESS_BESIDE.items()}
_EXTRA = ("megatron_extra_kwargs", "extra_megatron_kwargs")  # ms-swift's way to give any other of Megatron's settings
_WHEN_OFF = frozenset(known.HARMLESS_WHEN_OFF.split())
_OF_A_SCALING = {*rope.KNOWN, "rope_type", "type", "mrope_section", "mrope_interleaved"}
_SPECS = ("spec", "hybrid_stack_spec", "transformer_layer_spec", "mtp_layer_spec")
_WHOLE_SPEC = "megatron.core.transformer.spec_utils.ModuleSpec"  # Megatron-LM saves a hybrid model's so
_STOCK_SPECS = (
    "local",
    "megatron.core.models.gpt.",
    "megatron.bridge.models.gpt_provider.",
    "megatron.training.",
    "megatron.core.models.hybrid.",
    "megatron.bridge.models.hybrid.",
)


def unmapped(args: Mapping[str, Any]) -> Iterator[str]:
    """The saved settings that may change the model, and that no config holds. None means that one was not given."""
    of_the_trainer = [names for mark, names in _BESIDE.items() if mark in args]
    for name, value in args.items():
        if value is None or any(str(name) in names for names in of_the_trainer):
            continue
        if not _accounted_for(str(name), value):
            yield str(name)
    for name, value in fields(args.get("rope_scaling")).items():
        repeats_the_base = name == "rope_theta" and value == args.get("rotary_base")
        if name not in _OF_A_SCALING and not repeats_the_base:
            yield f"rope_scaling.{name}"


def _classes_in(spec: Any) -> Iterator[Any]:
    """The names of the classes at every depth of a layer spec."""
    waiting = [spec]
    seen = set()  # YAML's aliases can repeat a part, or put it inside itself
    while waiting:
        part = waiting.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, dict):
            waiting += part.values()
            if "_target_" in part:
                yield part["_target_"]


def _is_stock(spec: Any) -> bool:
    """Whether a layer spec is none, or one of Megatron's own. It is saved whole, as a function, or as two names."""
    if not spec:
        return True
    if fields(spec).get("_target_") == _WHOLE_SPEC:
        return all(str(module).startswith("megatron.core.") for module in _classes_in(spec))
    name = spec[0] if isinstance(spec, list | tuple) else fields(spec).get("_target_", spec)
    return isinstance(name, str) and name.startswith(_STOCK_SPECS)


def _accounted_for(name: str, value: Any) -> bool:
    if name in _SPECS:
        return _is_stock(value)
    if name in _WHEN_OFF:
        return not value or value in ("none", "None")
    if name in _EXTRA:
        if isinstance(value, dict):
            return all(str(inner) in _HARMLESS for inner in value)
        return not value
    if name == "partial_rotary_factor":  # ms-swift 3's
        return bool(value == 1)
    if name == "rope_scaling":
        return isinstance(value, bool | dict)
    if name == training.KIND:  # the others choose experts in their own way
        return all(kind in training.LOSSES for kind in training.listed(value))
    return name in _MAPPED or name in _HARMLESS
