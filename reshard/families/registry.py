"""Find the family of a config, or of an architecture."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator

from reshard import families
from reshard.errors import InputError
from reshard.families.family import Config, Family, NoFamilyError
from reshard.families.multimodal import Multimodal
from reshard.loaders import CORE
from reshard.model import Arch

ENTRY_POINTS = "reshard.families"
# Where two can express an architecture, the earlier is chosen. The rest come after these, by name.
_FIRST = "llama mistral qwen2 qwen3 mixtral qwen2_moe qwen3_moe granitemoe deepseek_v2 deepseek_v3 kimi_k2 glm4_moe"
_REFUSED = {
    "kimi_k3": "transformers cannot build it, so nothing has judged how Megatron holds it. Use Megatron Bridge.",
}


def _in_folder() -> Iterator[Family | Multimodal]:
    """Every public name, in any file here, that holds one."""
    for found in pkgutil.iter_modules(families.__path__, f"{families.__name__}."):
        held = vars(importlib.import_module(found.name)).items() if found.name != __name__ else ()
        yield from (value for name, value in held if isinstance(value, Family | Multimodal) and name[0] != "_")


_ALL = dict.fromkeys(_FIRST.split()) | {family.model_type: family for family in _in_folder() if family.model_type}
BUILT_IN = tuple(family for family in _ALL.values() if isinstance(family, Family))
MULTIMODAL = {name: family for name, family in _ALL.items() if isinstance(family, Multimodal)}


def family_of(config: Config) -> Family:
    wanted = config.get("model_type")
    if isinstance(wanted, str) and wanted in _REFUSED:
        raise NoFamilyError(f"reshard does not convert {wanted}: {_REFUSED[wanted]}")
    hears = isinstance(wanted, str) and wanted in MULTIMODAL and MULTIMODAL[wanted].audio
    parts = (part for part in (config, config.get("thinker_config")) if isinstance(part, dict))
    if not hears and any(part.get("audio_config") is not None for part in parts):
        raise NoFamilyError(
            f"The {wanted} model has an audio tower (audio_config), which reshard cannot convert. "
            "Save its language model alone, and convert that."
        )
    if isinstance(wanted, str) and wanted in MULTIMODAL:
        return MULTIMODAL[wanted].resolve(config, family_of)
    for family in _families():
        if family.model_type == wanted:
            return family
    raise (NoFamilyError if isinstance(wanted, str) else InputError)(
        f"config.json has the model_type {wanted!r}, which reshard does not know. It knows "
        f"{', '.join([*(family.model_type for family in _families()), *MULTIMODAL])}. "
        "docs/adding-a-family.md shows how to add one."
    )


def family_expressing(arch: Arch) -> Family | None:
    return next((family for family in _stock() if family.expresses(arch)), None)


def nearest_family(arch: Arch) -> tuple[Family, list[str]]:
    """The one that fails to express the fewest fields, and those fields."""
    return min(((family, family.unexpressed(arch)) for family in _stock()), key=lambda pair: len(pair[1]))


def _stock() -> Iterator[Family]:
    """The others need modules of a loader's own, which settings alone do not show."""
    return (family for family in _families() if any(build.loader == CORE for build in family.builds))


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
