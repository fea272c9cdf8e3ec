"""A tower as the check sees it, and transformers' two kinds of tower."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.image import Image


class Network(ABC):
    """A tower and its projector, with their weights on the meta device."""

    module: Any  # holds both, under the names that a checkpoint gives them
    blocks: Sequence[Any]
    parts: tuple[str, str, str, str]  # a block's first norm, attention, second norm and MLP
    deepstack: Sequence[int] = ()  # the blocks whose outputs are also projected, for the first language layers
    adds_bias = False  # as Megatron does, parts return (values, bias) and blocks (values, context)

    @abstractmethod
    def see(self, image: Image) -> list[Tensor]:
        """The features, then those of each deepstack block. Each has a row for each token."""

    def is_padding(self, name: str) -> bool:
        """Whether this rank's share of the weight is all dummy heads, and so rightly zero."""
        return False


class NativeInternViT(Network):
    parts = ("layernorm_before", "attention", "layernorm_after", "mlp")

    def __init__(self, model: Any) -> None:
        """From InternVLVisionModel, or from the whole of InternVL."""
        self._whole = getattr(model, "model", None)
        tower = model
        self.module = model
        if self._whole is not None:
            tower = self._whole.vision_tower
            self.module = torch.nn.ModuleDict(
                {"vision_tower": tower, "multi_modal_projector": self._whole.multi_modal_projector}
            )
        self.blocks = tower.encoder.layer

    def see(self, image: Image) -> list[Tensor]:
        if self._whole is None:
            return [self.module(image.pixels).last_hidden_state[0]]
        return [self._whole.get_image_features(pixel_values=image.pixels, return_dict=True).pooler_output[0]]


class QwenTower(Network):
    """Serves both sides, since a Megatron checkpoint holds transformers' own tower."""

    parts = ("norm1", "attn", "norm2", "mlp")

    def __init__(self, tower: Any, module: Any, device: Any) -> None:
        self._tower = tower
        self.module = module
        self.blocks = tower.blocks
        self.deepstack = sorted(getattr(tower.config, "deepstack_visual_indexes", ()))
        tower.rotary_emb = type(tower.rotary_emb)(tower.config).to(device)

    def see(self, image: Image) -> list[Tensor]:
        output = self._tower(image.pixels, grid_thw=image.grid, return_dict=True)
        if self.deepstack:
            return [output.pooler_output, *output.deepstack_features]
        return [output.pooler_output]
