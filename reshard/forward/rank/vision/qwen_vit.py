"""Qwen3.5's tower as Megatron Bridge builds it: megatron-core's TransformerBlock between two ends of its own.

The ends are written here. Like Bridge, this takes neither RoPE's base nor the blocks' activation from the config.
"""

from functools import partial
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch.nn import functional

from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.layers import MegatronNetwork, NormThenLinear, tower_config
from reshard.forward.rank.vision.native import qwen_image
from reshard.forward.request import Side

EPSILON = 1e-6
ROTARY_BASE = 10_000


class MegatronQwenVit(MegatronNetwork):
    parts = ("self_attention.linear_qkv.norm", "self_attention", "mlp.linear_fc1.norm", "mlp")
    unexercised = ("Megatron Bridge's tanh approximation of the GELU in the tower's merger: the exact one ran there",)

    def __init__(self, side: Side, model_config: Any, dtype: Any, device: Any) -> None:
        tower = model_config.vision_config
        config = tower_config(
            dtype,
            num_layers=tower.depth,
            hidden_size=tower.hidden_size,
            ffn_hidden_size=tower.intermediate_size,
            num_attention_heads=tower.num_heads,
            layernorm_epsilon=EPSILON,
            activation_func=partial(functional.gelu, approximate="tanh"),
        )
        self.module = MegatronModule(config)
        self.module.vision_model = _VisionModel(config, tower)
        self.blocks = self.module.vision_model.decoder.layers
        self.width = tower.hidden_size
        self.image = qwen_image(tower).to(device, dtype)

    def see(self) -> list[Tensor]:
        assert self.image.grid is not None
        _, rows, columns = self.image.grid[0].tolist()
        return [self.module.vision_model(self.image.pixels, rows, columns)]


class _VisionModel(MegatronModule):  # type: ignore[misc]
    def __init__(self, config: Any, tower: Any) -> None:
        super().__init__(config)
        self._merge = tower.spatial_merge_size
        patch = (tower.temporal_patch_size, tower.patch_size, tower.patch_size)
        convolution = torch.nn.Conv3d(tower.in_channels, tower.hidden_size, patch, stride=patch, device="meta")
        self.patch_embed = torch.nn.ModuleDict({"proj": convolution})
        self.pos_embed = torch.nn.Embedding(tower.num_position_embeddings, tower.hidden_size, device="meta")
        self.decoder = TransformerBlock(config, _layer_spec(), post_layer_norm=False)
        self.merger = _Merger(config, tower.hidden_size * self._merge**2, tower.out_hidden_size)

    def forward(self, pixels: Tensor, rows: int, columns: int) -> Tensor:
        convolution = self.patch_embed.proj
        hidden = convolution(pixels.unflatten(1, convolution.weight.shape[1:])).flatten(1)
        hidden = hidden + self._learned_positions(rows, columns)
        angles = self._angles(rows, columns).to(hidden.device)
        return self.merger(self.decoder(hidden[:, None], None, rotary_pos_emb=angles[:, None, None]))

    def _learned_positions(self, rows: int, columns: int) -> Tensor:
        """The square table of positions, stretched over the image."""
        table = self.pos_embed.weight
        side = int(len(table) ** 0.5)
        square = table[: side**2].T.unflatten(1, (side, side)).float()
        stretched = functional.interpolate(square[None], (rows, columns), mode="bilinear", align_corners=True)
        return self._in_patch_order(stretched[0].permute(1, 2, 0)).to(table.dtype)

    def _angles(self, rows: int, columns: int) -> Tensor:
        """RoPE's angles for each patch. Half of the frequencies follow its row, and half its column."""
        per_axis = self.config.kv_channels // 2
        frequencies = ROTARY_BASE ** -(torch.arange(0, per_axis, 2) / per_axis)
        cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).view(rows, columns, 2)
        angles = self._in_patch_order(cells)[:, :, None] * frequencies
        return angles.flatten(1).repeat(1, 2)

    def _in_patch_order(self, grid: Tensor) -> Tensor:
        """From [rows, columns, values] to a row for each patch. The patches that merge into one token are adjacent."""
        squares = grid.unflatten(1, (-1, self._merge)).unflatten(0, (-1, self._merge))
        return squares.transpose(1, 2).flatten(0, 3)


class _Merger(MegatronModule):  # type: ignore[misc]
    """Makes one token of each square of patches."""

    def __init__(self, config: Any, width: int, outputs: int) -> None:
        super().__init__(config)
        options = {"config": config, "init_method": config.init_method, "bias": True, "skip_bias_add": False}
        self.patch_norm = torch.nn.LayerNorm(config.hidden_size, EPSILON)
        self.linear_fc1 = ColumnParallelLinear(width, width, **options)
        self.linear_fc2 = RowParallelLinear(width, outputs, input_is_parallel=True, **options)

    def forward(self, hidden: Tensor) -> Tensor:
        squares = self.patch_norm(hidden).view(-1, 1, self.linear_fc1.input_size)
        inner, _ = self.linear_fc1(squares)
        features, _ = self.linear_fc2(functional.gelu(inner))
        return features[:, 0]


def _layer_spec() -> Any:
    attention = SelfAttentionSubmodules(NormThenLinear, DotProductAttention, RowParallelLinear)
    parts = TransformerLayerSubmodules(
        self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.no_mask}, attention),
        self_attn_bda=get_bias_dropout_add,
        mlp=ModuleSpec(MLP, submodules=MLPSubmodules(linear_fc1=NormThenLinear, linear_fc2=RowParallelLinear)),
        mlp_bda=get_bias_dropout_add,
    )
    return ModuleSpec(TransformerLayer, submodules=parts)
