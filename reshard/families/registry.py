"""Find the family of a config, or of an architecture."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator

from reshard import families
from reshard.errors import InputError
from reshard.families.borrowed import borrowed
from reshard.families.family import Config, Family, Guess, NoFamilyError
from reshard.families.multimodal import Multimodal
from reshard.model import Arch

ENTRY_POINTS = "reshard.families"
# Where two can express an architecture, the earlier is chosen. The rest come after these, by name.
_FIRST = "llama mistral qwen2 qwen3 mixtral qwen2_moe qwen3_moe granitemoe deepseek_v2 deepseek_v3 kimi_k2 glm4_moe"
_REFUSED = {
    "deepseek_v41": "no release of megatron-core builds it, so nothing has judged how Megatron holds it. Use ms-swift.",
    **dict.fromkeys(
        ("ernie5_5_moe", "ernie5_5"),
        "no release of megatron-core builds it, so nothing has judged how Megatron holds it. Use Megatron Bridge.",
    ),
}


def _in_folder() -> Iterator[Family | Multimodal]:
    """Every public name, in any file here, that holds one."""
    for module in pkgutil.iter_modules(families.__path__, f"{families.__name__}."):
        if module.name == __name__:
            continue
        for name, value in vars(importlib.import_module(module.name)).items():
            if isinstance(value, Family | Multimodal) and not name.startswith("_"):
                yield value


_ALL = dict.fromkeys(_FIRST.split()) | {family.model_type: family for family in _in_folder() if family.model_type}
BUILT_IN = tuple(family for family in _ALL.values() if isinstance(family, Family))
MULTIMODAL = {name: family for name, family in _ALL.items() if isinstance(family, Multimodal)}


def family_of(config: Config, guess: Guess | None = None) -> Family:
    """The family that a config names, or else a guess's. Raises NoFamilyError for a sound model that none maps."""
    wanted = config.get("model_type")
    name = wanted if isinstance(wanted, str) else ""
    if name in _REFUSED:
        raise NoFamilyError(f"reshard does not convert {name}: {_REFUSED[name]}")
    multimodal = MULTIMODAL.get(name)
    if _has_audio(config) and not (multimodal and multimodal.audio):
        raise NoFamilyError(
            f"The {wanted} model has an audio tower (audio_config), which reshard cannot convert. "
            "Save its language model alone, and convert that."
        )
    if multimodal:
        return multimodal.resolve(config, family_of)
    for family in _families():
        if family.model_type == wanted:
            return family.generation_of(config)
    if guess and guess.model_type == wanted:
        return borrowed(family_named(guess.family), guess, config)
    known = [*(family.model_type for family in _families()), *MULTIMODAL]
    error = NoFamilyError if isinstance(wanted, str) else InputError
    raise error(
        f"config.json has the model_type {wanted!r}, which reshard does not know. It knows {', '.join(known)}. "
        "docs/adding-a-family.md shows how to add one."
    )


def lenders() -> Iterator[Family]:
    """The families that a guess can name: language models that the forward check runs in megatron-core."""
    return (family for family in _stock() if not family.tower_names)


def family_named(name: str) -> Family:
    by_name = {family.model_type: family for family in lenders()}
    if name not in by_name:
        raise InputError(f"--family is {name[:80]!r}. Choose from auto, {', '.join(by_name)}.")
    return by_name[name]


def _has_audio(config: Config) -> bool:
    parts = (config, config.get("thinker_config"))
    return any(isinstance(part, dict) and part.get("audio_config") is not None for part in parts)


def family_expressing(arch: Arch) -> Family | None:
    return next((family for family in _stock() if family.expresses(arch)), None)


def nearest_family(arch: Arch) -> tuple[Family, list[str]]:
    """The family that fails to express the fewest fields, and those fields."""
    family = min(_stock(), key=lambda candidate: len(candidate.unexpressed(arch)))
    return family, family.unexpressed(arch)


def _stock() -> Iterator[Family]:
    """The families that megatron-core builds. The others need modules that settings alone do not show."""
    return (family for family in _families() if family.in_core)


def _families() -> Iterator[Family]:
    yield from BUILT_IN
    yield from _installed()


@functools.cache
def _installed() -> list[Family]:
    from importlib.metadata import entry_points  # slow, and seldom needed

    installed = []
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            family = entry.load()
        except MemoryError:
            raise
        except Exception as error:
            raise InputError(f"The family {entry.value} failed to load ({error!r}). Mend or uninstall it.") from error
        if not isinstance(family, Family):
            raise InputError(f"The entry point {entry.value} is not a Family. Mend or uninstall its package.")
        installed.append(family)
    return installed
