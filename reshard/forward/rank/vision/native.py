"""transformers' own towers. Each also serves a Megatron checkpoint whose loader keeps the tower whole."""

from abc import abstractmethod
from types import SimpleNamespace
from typing import Any

import torch

from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.image import Image, grid_of_patches, one_tile
from reshard.forward.rank.vision.network import Network


class NativeTower(Network):
    """The tower of one of transformers' vision-language models."""

    children: tuple[str, ...]  # the attributes that hold the tower, and then any projector
    blocks_path = "blocks"  # in the tower
    parts = ("norm1", "attn", "norm2", "mlp")

    def __init__(self, model: Any, device: Any) -> None:
        self.joiner = getattr(model, "model", model)  # the module that joins the tower to the language model
        self.module = torch.nn.ModuleDict({name: getattr(self.joiner, name) for name in self.children})
        self._tower = self.module[self.children[0]]
        self.blocks = self._tower.get_submodule(self.blocks_path)
        self.width = self._tower.config.hidden_size
        self.image = self._make_image(model.config).to(device, model.dtype)
        self._compute_tables(device)

    def see(self) -> list[Tensor]:
        output = self.joiner.get_image_features(self.image.pixels, **self.image.layout, return_dict=True)
        features = [output.pooler_output]
        if self.deepstack:
            features += output.deepstack_features
        return [of_images[0] for of_images in features]

    def as_output(self, features: list[Tensor]) -> Any:
        """What the model's `get_image_features` would give for the deepstack features and then the projector's."""
        # Images of any size come one by one, and tiles in one tensor.
        *deepstack, projected = (rows[None] if self.image.grid is None else (rows,) for rows in features)
        return SimpleNamespace(pooler_output=projected, deepstack_features=deepstack)

    @abstractmethod
    def _make_image(self, config: Any) -> Image:
        """An image that the model of this config takes."""

    def _compute_tables(self, device: Any) -> None:
        """Make again what no checkpoint holds, and so was left on the meta device."""
        self._tower.rotary_emb = type(self._tower.rotary_emb)(self._tower.config).to(device)


class QwenTower(NativeTower):
    """Qwen's towers, and GLM's, which follows them."""

    children = ("visual",)

    def __init__(self, model: Any, device: Any) -> None:
        super().__init__(model, device)
        if hasattr(self._tower, "deepstack_merger_list"):  # Qwen3.5's config may list blocks that its code ignores
            listed = list(self._tower.config.deepstack_visual_indexes)
            blocks = [number for number in range(len(self.blocks)) if number in listed]
            self.deepstack = {number: self._tower.deepstack_merger_list[listed.index(number)] for number in blocks}

    def _make_image(self, config: Any) -> Image:
        return qwen_image(config.vision_config)


class Llama4Tower(NativeTower):
    children = ("vision_model", "multi_modal_projector")
    blocks_path = "model.layers"
    parts = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
    block_input = "hidden_state"
    returns_tuple = True

    def _make_image(self, config: Any) -> Image:
        tower = config.vision_config
        size = (tower.image_size, tower.image_size)
        return one_tile(tower.num_channels, size, (tower.patch_size, tower.patch_size), tower.pixel_shuffle_ratio)


class InternVlTower(NativeTower):
    children = ("vision_tower", "multi_modal_projector")
    blocks_path = "encoder.layer"
    parts = ("layernorm_before", "attention", "layernorm_after", "mlp")

    def _make_image(self, config: Any) -> Image:
        return intern_image(config)

    def _compute_tables(self, device: Any) -> None:
        """Its positions are all learned."""


class InternVitAlone(Network):
    parts = InternVlTower.parts

    def __init__(self, model: Any, device: Any) -> None:
        self.module = model
        self.blocks = model.encoder.layer
        self.width = model.config.hidden_size
        self.image = intern_image(model.config).to(device, model.dtype)

    def see(self) -> list[Tensor]:
        return [self.module(self.image.pixels).last_hidden_state[0]]


def qwen_image(tower: Any) -> Image:
    values = tower.in_channels * tower.temporal_patch_size * tower.patch_size**2
    return grid_of_patches((tower.spatial_merge_size, tower.spatial_merge_size), (values,))


def intern_image(config: Any) -> Image:
    """An image for InternVL's config, or for that of its tower alone."""
    tower = getattr(config, "vision_config", config)
    return one_tile(tower.num_channels, tower.image_size, tower.patch_size, getattr(config, "downsample_ratio", 1))
