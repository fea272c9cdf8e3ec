"""The keys that vLLM and SGLang read in place of those of transformers, and the patterns that they take for granted.

A family lists a Reading for each. The Hugging Face writer holds them against the model that it writes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from reshard.engines import SGLANG, VLLM
from reshard.families.family import Config, Reading
from reshard.model import Arch

BOTH = (VLLM, SGLANG)


def key(name: str, value: Callable[[Arch], Any], absent: Any = None) -> Reading:
    """A key whose value follows from the model. `absent` is what the engines take if the config lacks it."""
    return Reading(
        BOTH,
        holds=lambda config, arch: config.get(name, absent) == value(arch),
        keys=lambda config, arch: {name: value(arch)},
    )


def exactly(keys: Callable[[Config, Arch], Config]) -> Reading:
    """Keys that must have just these values."""

    def holds(config: Config, arch: Arch) -> bool:
        return all(config.get(name) == value for name, value in keys(config, arch).items())

    return Reading(BOTH, holds, keys)


def needed(**values: Any) -> tuple[Reading, ...]:
    """Keys that have one value in the whole family, and without which an engine fails or computes something else."""
    return tuple(_constant(name, value) for name, value in values.items())


def _constant(name: str, value: Any) -> Reading:
    return key(name, lambda _: value)


def usual(**values: Any) -> Reading:
    """Keys of the family's releases that the engines read and can do without. Only a new config is given them."""
    return usually(lambda arch: values)


def usually(keys: Callable[[Arch], Config]) -> Reading:
    """As `usual`, for keys that depend on the model."""
    return Reading((), holds=lambda config, arch: True, keys=lambda config, arch: keys(arch))


def marks(name: str, field: str, engines: Sequence[str] = BOTH) -> Reading:
    """A list with 1 for each layer that this field of Arch has, and 0 for the others."""
    return Reading(
        engines,
        holds=lambda config, arch: starts_with(config.get(name), marked(arch, field)),
        keys=lambda config, arch: {name: marked(arch, field)},
    )


def marked(arch: Arch, field: str) -> list[int]:
    return [int(layer in arch.get(field)) for layer in range(arch.layers)]


def starts_with(given: Any, wanted: list[int]) -> bool:
    """Some releases' lists go on through the MTP layers."""
    return isinstance(given, list) and given[: len(wanted)] == wanted


def interval(
    name: str, layers: Callable[[Arch], Sequence[int]], what: str, engines: Sequence[str], absent: int | None = None
) -> Reading:
    """A number N which says that every Nth layer is one of `layers`, and no other is."""

    def holds(config: Config, arch: Arch) -> bool:
        step = config.get(name, absent)
        return type(step) is int and step > 0 and list(layers(arch)) == every(step, arch)

    def keys(config: Config, arch: Arch) -> Config:
        return {name: min(layers(arch), default=arch.layers) + 1}

    return Reading(engines, holds, keys, f"gives {what} to every Nth layer, by {name}")


def every(step: int, arch: Arch) -> list[int]:
    return list(range(step - 1, arch.layers, step))


def dense_first(absent: int | None = None, engines: Sequence[str] = BOTH) -> Reading:
    """For a family in which transformers goes by mlp_layer_types."""
    name = "first_k_dense_replace"

    def holds(config: Config, arch: Arch) -> bool:
        first = config.get(name, absent)
        return type(first) is int and arch.moe_layers == tuple(range(first, arch.layers))

    def keys(config: Config, arch: Arch) -> Config:
        return {name: arch.layers - len(arch.moe_layers)}

    return Reading(engines, holds, keys, f"takes the dense layers to be the first, by {name}")


def fixed(engines: Sequence[str], holds: Callable[[Config, Arch], bool], assumption: str) -> Reading:
    """A pattern in the engines' code, which no key changes."""
    return Reading(engines, holds, lambda config, arch: {}, assumption)


EVERY_LAYER_SPARSE = fixed(
    [SGLANG], lambda config, arch: len(arch.moe_layers) == arch.layers, "gives experts to every layer"
)._replace(by_design=True)


def _has_no_window(config: Config, arch: Arch) -> bool:
    """A window as long as the context hides nothing."""
    return not arch.window or arch.window >= arch.max_positions


def without_window(*engines: str) -> Reading:
    """For engines whose model of the family has no sliding window."""
    return fixed(engines, _has_no_window, "attends to every token, whatever sliding_window says")._replace(
        by_design=True
    )


def _has_a_window(config: Config, arch: Arch) -> bool:
    return bool(arch.window_layers)


SOME_LAYER_SLIDES = fixed([SGLANG], _has_a_window, "needs a layer with a sliding window")._replace(silent=False)
