"""Megatron's gated DeltaNet without fla, and without Transformer Engine.

In deterministic mode Megatron has its own torch code for the convolution and the delta rule. That runs on a GPU too,
since fla's kernel takes no fp32.
"""

import dataclasses
import os
import sys
from typing import Any

from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.ssm.gated_delta_net import GatedDeltaNet
from megatron.core.transformer.identity_op import IdentityOp

from reshard.forward.rank.mcore.stand_ins.layers import NormLinear
from reshard.forward.rank.tensors import Tensor


def install() -> None:
    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"  # or the other layers' attention refuses deterministic mode
    for base in GatedDeltaNet.__mro__:  # which file imports fla differs by release
        names = vars(sys.modules[base.__module__])
        if "HAVE_FLA" in names:
            names.update(HAVE_FLA=True, l2norm=l2norm)


def adapt(spec: Any, config: Any, te: bool, first: int) -> None:
    deltanet = variants.get_gated_delta_net_module_spec(config, None if te else _LocalBackend())
    pattern = variants.get_linear_attention_pattern(config)
    for index, layer in enumerate(spec.layer_specs):
        if pattern[first + index]:  # copied, since layers share their specs
            parts = dataclasses.replace(layer.submodules, input_layernorm=IdentityOp, self_attention=deltanet)
            spec.layer_specs[index] = dataclasses.replace(layer, submodules=parts)


def l2norm(heads: Tensor) -> Tensor:
    return (heads * (heads.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(heads.dtype)


class _LocalBackend(LocalSpecProvider):  # type: ignore[misc]
    def column_parallel_layer_norm_linear(self) -> type:
        return NormLinear
