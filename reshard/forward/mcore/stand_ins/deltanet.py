"""Megatron's gated DeltaNet without fla, and without Transformer Engine.

In deterministic mode Megatron has its own torch code for the convolution and the delta rule. That runs on a GPU too,
since fla's kernel takes no fp32.
"""

import dataclasses
import os
import sys
from typing import Any

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.identity_op import IdentityOp

from reshard.forward.mcore.stand_ins.norm import rms_norm
from reshard.forward.tensors import Tensor


def adapt(spec: Any, config: Any, te: bool, first: int) -> None:
    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"  # or the other layers' attention refuses deterministic mode
    deltanet = variants.get_gated_delta_net_module_spec(config, None if te else _LocalBackend())
    for base in deltanet.module.__mro__:  # which file imports fla differs by release
        if "HAVE_FLA" in (names := vars(sys.modules[base.__module__])):
            names.update(HAVE_FLA=True, l2norm=_l2norm)
    pattern = variants.get_linear_attention_pattern(config)
    for index, layer in enumerate(spec.layer_specs):
        if pattern[first + index]:  # copied, since layers share their specs
            parts = dataclasses.replace(layer.submodules, input_layernorm=IdentityOp, self_attention=deltanet)
            spec.layer_specs[index] = dataclasses.replace(layer, submodules=parts)


def _l2norm(heads: Tensor) -> Tensor:
    return (heads * (heads.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(heads.dtype)


class _LayerNormColumnParallelLinear(ColumnParallelLinear):  # type: ignore[misc]
    """Has the names of Transformer Engine's fused layer, which are the only ones that Megatron loads here."""

    def __init__(self, inputs: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(inputs, *args, **kwargs)
        self.layer_norm_weight = torch.nn.Parameter(torch.empty(inputs))

    def forward(self, hidden: Tensor) -> Any:
        return super().forward(rms_norm(hidden, self.layer_norm_weight, self.config))


class _LocalBackend(LocalSpecProvider):  # type: ignore[misc]
    def column_parallel_layer_norm_linear(self) -> type:
        return _LayerNormColumnParallelLinear
