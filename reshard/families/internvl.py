"""InternVL: an InternViT, a projector, and any language model that reshard knows."""

import dataclasses

from reshard.families.family import Config, Field, Prefixes
from reshard.families.internvit import NATIVE_NAMES, NATIVE_TOWER, REMOTE_NAMES, REMOTE_TOWER
from reshard.families.multimodal import Multimodal


def _projector(config: Config, known: Config) -> Config:
    """Pixel shuffle folds neighbouring patches into one wider token."""
    tower = known["vision"]
    wide = tower.hidden * int(1 / config.get("downsample_ratio", 0.5)) ** 2
    return {"vision": dataclasses.replace(tower, projector=(wide, known["hidden"]))}


_PROJECTOR = Field(_projector, lambda arch: {})

INTERNVL = Multimodal(
    "internvl",
    "InternVLForConditionalGeneration",
    text_key="text_config",
    language=None,
    tower=NATIVE_TOWER,
    joint=(_PROJECTOR,),
    tower_names=(NATIVE_NAMES,),
    prefixes=(
        Prefixes("language_model.model.", "language_model.", "vision_tower.", "multi_modal_projector."),
        Prefixes("model.language_model.", "", "model.vision_tower.", "model.multi_modal_projector."),
    ),
)
INTERNVL_REMOTE = Multimodal(
    "internvl_chat",
    "InternVLChatModel",
    text_key="llm_config",
    language=None,
    tower=REMOTE_TOWER,
    joint=(_PROJECTOR,),
    tower_names=(REMOTE_NAMES,),
    prefixes=(Prefixes("language_model.model.", "language_model.", "vision_model.", "mlp1."),),
)
