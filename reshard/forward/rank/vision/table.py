"""Each model's tower: its class in transformers, and how each loader of Megatron checkpoints holds it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from reshard.forward.rank.vision.moonvit import MoonVit
from reshard.forward.rank.vision.native import InternVitAlone, InternVlTower, Llama4Tower, QwenTower
from reshard.forward.rank.vision.network import Network
from reshard.forward.request import Side
from reshard.loaders import SWIFT


class Whole(NamedTuple):
    """A tower that is whole on each rank, with this before its Hugging Face names."""

    prefix: str


# Or a tower of Megatron's layers, from a side, transformers' config, a dtype and a device.
Form = Whole | Callable[[Side, Any, Any, Any], Network]


class TowerRow(NamedTuple):
    native: Callable[[Any, Any], Network]  # from transformers' model and a device
    in_megatron: Form
    by_loader: Mapping[str, Form] = {}  # where a loader holds it otherwise


# These import megatron-core, which a Hugging Face side does without.
def _intern_vit(*args: Any) -> Network:
    from reshard.forward.rank.vision.internvit import MegatronInternViT

    return MegatronInternViT(*args)


def _qwen_vit(*args: Any) -> Network:
    from reshard.forward.rank.vision.qwen_vit import MegatronQwenVit

    return MegatronQwenVit(*args)


_UNDER_VISUAL = Whole("visual.")  # ms-swift keeps every tower in a module of this name
_QWEN_VL = TowerRow(QwenTower, _UNDER_VISUAL)
_QWEN3_5 = TowerRow(QwenTower, _qwen_vit, {SWIFT: _UNDER_VISUAL})
TOWERS = {
    "glm4v_moe": TowerRow(QwenTower, Whole(""), {SWIFT: _UNDER_VISUAL}),
    "glm5_next": TowerRow(QwenTower, Whole("")),
    "intern_vit_6b": TowerRow(InternVitAlone, _intern_vit),
    "internvl": TowerRow(InternVlTower, _intern_vit),
    "internvl_chat": TowerRow(InternVlTower, _intern_vit),
    "internvl_vision": TowerRow(InternVitAlone, _intern_vit),
    "kimi_k25": TowerRow(MoonVit, Whole(""), {SWIFT: _UNDER_VISUAL}),
    "llama4": TowerRow(Llama4Tower, _UNDER_VISUAL),
    "qwen2_5_vl": _QWEN_VL,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_vl": _QWEN_VL,
    "qwen3_vl_moe": _QWEN_VL,
}


def native_network(side: Side, model: Any, device: Any) -> Network:
    """The tower of a side's model in transformers."""
    return TOWERS[side.config["model_type"]].native(model, device)


def megatron_form(side: Side) -> Form:
    """How a Megatron side's loader holds the tower. The checkpoint's own keys have no say, as in that loader."""
    tower = TOWERS[side.config["model_type"]]
    return tower.by_loader.get(side.loader, tower.in_megatron)
