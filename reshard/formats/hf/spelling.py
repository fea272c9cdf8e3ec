"""Choose keys that the family's loaders read, and check that those are the keys about to be written.

reshard reads more spellings than the loaders do, and a model can come to the writer in any of them. All layers of a
kind share their names, so nothing here goes through the keys one by one.
"""

import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.describe import with_config
from reshard.encodings import modelopt
from reshard.encodings.base import method
from reshard.engines import ENGINES, SGLANG, TRANSFORMERS, VLLM, Misload
from reshard.errors import InputError, some
from reshard.families.family import Family, Fused, Names
from reshard.families.registry import family_of
from reshard.model import logical_tensors

_EXPERTS = "experts."
_REPORT = "This is a fault in reshard. Please report it."


class _Stack(NamedTuple):
    """The decoder's layers, or the MTP layers."""

    written: Names
    read: list[Names]  # the spellings of plain tensors that the loaders read. The first has every name
    quantised_experts: bool


def as_loaded(model: Description, encoded: Collection[str], loader: str | None) -> Family:
    """The model's family, with the usual spelling in place of any that its loaders would not read."""
    if not model.family_name:
        return model.family
    decoder, mtp = _stacks(model, encoded, loader)
    quantised = bool(encoded)
    return dataclasses.replace(model.family, names=_respelt(decoder, quantised), mtp_names=_respelt(mtp, quantised))


def _respelt(stack: _Stack, quantised: bool) -> Names:
    usual = stack.read[0]
    names = dict(stack.written)
    for name in _unread(stack, quantised):
        names[name] = usual[name]
    return names


def require_loaded(model: Description, encoded: Collection[str], loader: str | None) -> None:
    """Refuse to write a key that the loaders do not read, or to leave out one that they need."""
    if not model.family_name:
        return
    decoder, mtp = _stacks(model, encoded, loader)
    unread = list(_unread(decoder, bool(encoded)))
    if model.arch.mtp_layers:
        unread += _unread(mtp, bool(encoded))
    if unread:
        raise InputError(f"The loaders of {model.family_name} would not read the keys of {some(unread)}. {_REPORT}")
    built = with_config(model, model.config).arch  # a loader makes its parameters from the config alone
    if built == model.arch:
        return
    needed = logical_tensors(built, megatron=False)
    written = logical_tensors(model.arch, megatron=False)
    if differing := [name for name in needed | written if needed.get(name) != written.get(name)]:
        raise InputError(f"The config and the tensors of the output would disagree on {some(differing)}. {_REPORT}")


def misloads(model: Description, encoded: Collection[str]) -> list[Misload]:
    """Where the family's loaders read different spellings, those that do not read the one written."""
    if not (model.family_name and model.arch.moe_layers):
        return []
    decoder, _ = _stacks(model, encoded, TRANSFORMERS)
    if decoder.quantised_experts:
        return _of_quantised_experts(model, decoder)
    usual = family_of(model.config, model.family.guess)
    if not usual.served:
        return []
    if all(model.family.names[name] == key for name, key in usual.served.names.items()):
        return [Misload(TRANSFORMERS, True, f"{usual.served.why}. Give --loader transformers.")]
    sentence = (
        f"{usual.served.why}. This output is for transformers, and {ENGINES[VLLM]} and {ENGINES[SGLANG]} will not "
        "load it. For those, give --loader vllm or --loader sglang."
    )
    return [Misload(VLLM, False, sentence), Misload(SGLANG, False, sentence)]


def _of_quantised_experts(model: Description, decoder: _Stack) -> list[Misload]:
    """Serving engines read them one by one in every family, and transformers only in some."""
    key = decoder.written[f"{_EXPERTS}down"]
    if isinstance(key, Fused) or any(names.get(f"{_EXPERTS}down") == key for names in decoder.read):
        return []
    if modelopt.algorithm(model.config):  # transformers reads none of its forms, and the quantiser says so
        return []
    sentence = (
        f"transformers does not read these quantised experts of {model.family_name}, and would fill them at random. "
        "For it, give --dtype fp8 --keep-plain experts, or --dtype bf16."
    )
    return [Misload(TRANSFORMERS, not model.is_copy, sentence)]


def _stacks(model: Description, encoded: Collection[str], loader: str | None) -> tuple[_Stack, _Stack]:
    usual = family_of(model.config, model.family.guess)
    names = dict(usual.names)
    if usual.served and loader in (VLLM, SGLANG):
        names |= usual.served.names
    names |= usual.names_by_method.get(str(method(model.config)), {})
    written = model.family
    return (
        _Stack(written.names, [names, *usual.loaded_names], _has_quantised_experts(model, encoded, mtp=False)),
        _Stack(
            {**written.names, **written.mtp_names},
            [{**names, **usual.mtp_names}, *usual.loaded_names],
            _has_quantised_experts(model, encoded, mtp=True),
        ),
    )


def _has_quantised_experts(model: Description, encoded: Collection[str], mtp: bool) -> bool:
    """Engines hold a layer's experts as one module, so the first stands for them all."""
    arch = model.arch
    layers = range(arch.layers, len(arch.stack)) if mtp else arch.moe_layers
    return any(f"layers.{layer}.{_EXPERTS}0.{part}" in encoded for layer in layers for part in ("up", "down"))


def _unread(stack: _Stack, quantised: bool) -> Iterator[str]:
    """The names that are spelt as no loader reads them.

    A quantised model follows the published one, whose config lists modules by those names. Only experts that are
    all plain must still be spelt as usual there, since a loader holds them as it does in a plain model.
    """
    for name, key in stack.written.items():
        if quantised and (stack.quantised_experts or not name.startswith(_EXPERTS)):
            continue
        if all(names.get(name) != key for names in stack.read):
            yield name
