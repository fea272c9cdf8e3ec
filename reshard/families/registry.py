"""Find the family of a config, or of an architecture."""

import functools
from collections.abc import Iterator

from reshard.errors import InputError
from reshard.families.deepseek_v2 import DEEPSEEK_V2
from reshard.families.deepseek_v3 import DEEPSEEK_V3, KIMI_K2
from reshard.families.family import Config, Family
from reshard.families.glm4_moe import GLM4_MOE
from reshard.families.gpt_oss import GPT_OSS
from reshard.families.granitemoe import GRANITEMOE
from reshard.families.internvit import INTERNVIT, INTERNVIT_REMOTE
from reshard.families.internvl import INTERNVL, INTERNVL_REMOTE
from reshard.families.llama import LLAMA
from reshard.families.mistral import MISTRAL
from reshard.families.mixtral import MIXTRAL
from reshard.families.qwen2 import QWEN2
from reshard.families.qwen2_5_vl import QWEN2_5_VL
from reshard.families.qwen2_moe import QWEN2_MOE
from reshard.families.qwen3 import QWEN3
from reshard.families.qwen3_moe import QWEN3_MOE
from reshard.families.qwen3_vl import QWEN3_VL, QWEN3_VL_MOE
from reshard.model import Arch

ENTRY_POINTS = "reshard.families"
# Where two can express an architecture, the earlier is chosen.
BUILT_IN = (
    *(LLAMA, MISTRAL, QWEN2, QWEN3),
    *(MIXTRAL, QWEN2_MOE, QWEN3_MOE, GRANITEMOE, DEEPSEEK_V2, DEEPSEEK_V3, KIMI_K2, GLM4_MOE, GPT_OSS),
    *(INTERNVIT, INTERNVIT_REMOTE),
)
MULTIMODAL = {m.model_type: m for m in (INTERNVL, INTERNVL_REMOTE, QWEN2_5_VL, QWEN3_VL, QWEN3_VL_MOE)}


def family_of(config: Config) -> Family:
    wanted = config.get("model_type")
    if any("audio_config" in part for part in (config, config.get("thinker_config")) if isinstance(part, dict)):
        raise InputError(
            f"The {wanted} model has an audio tower (audio_config), which reshard cannot convert. "
            "Save its language model alone, and convert that."
        )
    if isinstance(wanted, str) and wanted in MULTIMODAL:
        return MULTIMODAL[wanted].resolve(config, family_of)
    for family in _families():
        if family.model_type == wanted:
            return family
    raise InputError(
        f"config.json has the model_type {wanted!r}, which reshard does not know. It knows "
        f"{', '.join([*(family.model_type for family in _families()), *MULTIMODAL])}. "
        "docs/adding-a-family.md shows how to add one."
    )


def family_expressing(arch: Arch) -> Family | None:
    return next((family for family in _families() if family.expresses(arch)), None)


def nearest_family(arch: Arch) -> tuple[Family, list[str]]:
    """The one that fails to express the fewest fields, and those fields."""
    return min(((family, family.unexpressed(arch)) for family in _families()), key=lambda pair: len(pair[1]))


def _families() -> Iterator[Family]:
    yield from BUILT_IN
    yield from _installed()


@functools.cache
def _installed() -> list[Family]:
    from importlib.metadata import entry_points  # slow, and seldom needed

    families = []
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            family = entry.load()
        except MemoryError:
            raise
        except Exception as error:
            raise InputError(f"The family {entry.value} failed to load ({error!r}). Mend or uninstall it.") from error
        if not isinstance(family, Family):
            raise InputError(f"The entry point {entry.value} is not a Family. Mend or uninstall its package.")
        families.append(family)
    return families
