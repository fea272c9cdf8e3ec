"""InternVL: an InternViT, a projector, and any language model that reshard knows."""

import dataclasses

from reshard.families import fields
from reshard.families.family import Config, Field, Prefixes
from reshard.families.internvit import NATIVE_NAMES, NATIVE_TOWER, REMOTE_NAMES, REMOTE_TOWER
from reshard.families.multimodal import Multimodal


def _projector(config: Config, known: Config) -> Config:
    """Pixel shuffle folds neighbouring patches into one wider token."""
    tower = known["vision"]
    wide = tower.hidden * int(1 / config.get("downsample_ratio", 0.5)) ** 2
    return {"vision": dataclasses.replace(tower, projector=(wide, known["hidden"]))}


def _remote_features(config: Config, known: Config) -> Config:
    """In transformers' terms, so that the two spellings of one model agree. Its pixel shuffle is the second version."""
    given = {"vision_feature_layer": config.get("select_layer", -1), "ps_version": config.get("ps_version", "v1")}
    return _FEATURES.read(given, known)


_PROJECTOR = Field(_projector, lambda arch: {})
_FEATURES = fields.for_images(
    projector_hidden_act="gelu", vision_feature_layer=-1, vision_feature_select_strategy="default", ps_version="v2"
)
_PREPROCESSING = fields.ignored(
    *("image_seq_length", "force_image_size", "dynamic_image_size", "min_dynamic_patch", "max_dynamic_patch"),
    *("pad2square", "use_thumbnail", "template", "system_message"),
)

INTERNVL = Multimodal(
    "internvl",
    "InternVLForConditionalGeneration",
    text_key="text_config",
    language=None,
    tower=NATIVE_TOWER,
    joint=(_PROJECTOR, _FEATURES, _PREPROCESSING),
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
    joint=(_PROJECTOR, Field(_remote_features, _FEATURES.write), _PREPROCESSING),
    tower_names=(REMOTE_NAMES,),
    prefixes=(Prefixes("language_model.model.", "language_model.", "vision_model.", "mlp1."),),
)
