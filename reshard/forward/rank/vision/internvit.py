"""InternViT on megatron-core's CLIPViTModel, and the projector of its LLaVA layout.

The wheel has neither layer scale nor a QK norm over all heads. Those are written here.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.models.multimodal.llava_model import pixel_shuffle
from megatron.core.models.vision.clip_vit_model import CLIPViTModel
from megatron.core.models.vision.multimodal_projector import MultimodalProjector
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

from reshard.forward import configs
from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.layers import MegatronNetwork, NormThenLinear, tower_config, tp_size
from reshard.forward.rank.vision.native import intern_image
from reshard.forward.request import Side

PROJECTOR_EPSILON = 1e-5  # torch's default, which InternVL's projector leaves alone


class MegatronInternViT(MegatronNetwork):
    parts = ("input_layernorm", "self_attention", "pre_mlp_layernorm", "mlp")

    def __init__(self, side: Side, model_config: Any, dtype: Any, device: Any) -> None:
        """The dummy heads are those of the saved TP, which the running TP divides."""
        tower = getattr(model_config, "vision_config", model_config)
        saved_tp = side.layout.tp
        real = tower.num_attention_heads
        size = tower.hidden_size // tower.num_attention_heads
        heads = math.ceil(real / saved_tp) * saved_tp
        first_head = heads // tp_size() * mpu.get_tensor_model_parallel_rank()
        self._all_dummies = first_head >= real
        config = tower_config(
            dtype,
            num_layers=tower.num_hidden_layers,
            hidden_size=tower.hidden_size,
            ffn_hidden_size=tower.intermediate_size,
            num_attention_heads=heads,
            kv_channels=size,
            normalization="RMSNorm" if tower.norm_type == "rms_norm" else "LayerNorm",
            layernorm_epsilon=tower.layer_norm_eps,
            qk_layernorm=tower.use_qk_norm,
        )
        height, width = tower.image_size
        patch = tower.patch_size[0]
        self._tower = CLIPViTModel(
            config, _layer_spec(tower), patch_dim=patch, img_h=height, img_w=width, model_subtype="internvit"
        )
        self.module = self._tower
        self.blocks = self._tower.decoder.layers
        self.width = tower.hidden_size
        self.image = intern_image(model_config).to(device, dtype)
        self._projector = None
        if not configs.is_tower(side.config):
            language_width = side.megatron_args["hidden_size"]
            sizes = {"hidden_size": language_width, "ffn_hidden_size": language_width, "num_attention_heads": tp_size()}
            config = tower_config(dtype, num_layers=1, layernorm_epsilon=PROJECTOR_EPSILON, **sizes)
            linears = MLPSubmodules(linear_fc1=NormThenLinear, linear_fc2=RowParallelLinear)
            self._projector = MultimodalProjector(config, linears, "mlp", 4 * tower.hidden_size)
            self.module = MegatronModule(config)
            self.module.vision_model = self._tower
            self.module.vision_projection = self._projector

    def see(self) -> list[Tensor]:
        hidden = self._tower(self.image.pixels)
        if self._projector is None:
            return [hidden[0]]
        patches = pixel_shuffle(hidden[:, 1:])  # without the class token
        return [self._projector(patches.transpose(0, 1))[:, 0]]

    def is_padding(self, name: str) -> bool:
        return self._all_dummies and ".self_attention." in name and not name.endswith("linear_proj.bias")


def _layer_spec(tower: Any) -> Any:
    def linear_qkv(*args: Any, bias: bool, **kwargs: Any) -> Any:
        """Megatron would give it a bias whenever the other linear layers have one."""
        return ColumnParallelLinear(*args, bias=tower.attention_bias, **kwargs)

    qk_norm = _NormOverHeads if tower.use_qk_norm else None
    attention = SelfAttentionSubmodules(linear_qkv, DotProductAttention, RowParallelLinear, qk_norm, qk_norm)
    parts = TransformerLayerSubmodules(
        input_layernorm=WrappedTorchNorm,
        self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.no_mask}, attention),
        pre_mlp_layernorm=WrappedTorchNorm,
        mlp=ModuleSpec(MLP, submodules=MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)),
    )
    return ModuleSpec(_ScaledLayer, submodules=parts)


class _ScaledLayer(TransformerLayer):  # type: ignore[misc]
    """Multiplies each branch, bias included, by a learned vector before it joins the residual."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for join, scale in (("self_attn_bda", "ls1"), ("mlp_bda", "ls2")):
            self.register_parameter(scale, torch.nn.Parameter(torch.empty(self.config.hidden_size)))
            delattr(self, join)
            setattr(self, join, partial(self._joiner, scale))

    def _joiner(self, scale: str, training: bool, fused: bool) -> Callable[..., Tensor]:
        def join(branch: tuple[Tensor, Tensor | None], residual: Tensor, dropout: float) -> Tensor:
            values, bias = branch
            return residual + getattr(self, scale) * (values if bias is None else values + bias)

        return join


class _NormOverHeads(torch.nn.Module):  # type: ignore[misc]
    """RMS norm over the real heads of all ranks together. Each rank holds the weights of its own heads."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        share = hidden_size * config.num_attention_heads // tp_size()  # `hidden_size` is one head's
        self.weight = torch.nn.Parameter(torch.empty(share))
        self._eps = eps
        self._width = config.hidden_size
        self._real = max(0, self._width - share * mpu.get_tensor_model_parallel_rank())

    def forward(self, heads: Tensor) -> Tensor:
        flat = heads.flatten(2).float()
        squares = flat[..., : self._real].square().sum(-1, keepdim=True)
        dist.all_reduce(squares, group=mpu.get_tensor_model_parallel_group())
        normed = (flat * (squares / self._width + self._eps).rsqrt()).to(heads.dtype)
        return (normed * self.weight).view(heads.shape)

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        groups = {"tp_group": mpu.get_tensor_model_parallel_group(), "dp_cp_group": metadata["dp_cp_group"]}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"weight": 0}, sharded_offsets, **groups)
