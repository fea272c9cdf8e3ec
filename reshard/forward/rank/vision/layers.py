"""What the towers that are made of Megatron's layers share."""

from typing import Any

import torch
from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer.transformer_config import TransformerConfig

from reshard.forward import modules
from reshard.forward.modules.axes import Sharding
from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.network import Network


class MegatronNetwork(Network):
    """A tower of Megatron's layers, which TP cuts. Its module has the checkpoint's names."""

    returns_tuple = True
    adds_bias = True

    def sharding(self, name: str) -> Sharding:
        return modules.tower_sharding(name)


def tp_size() -> int:
    return int(mpu.get_tensor_model_parallel_world_size())


def tower_config(dtype: Any, **settings: Any) -> Any:
    """Megatron's config for a tower at the running TP."""
    usual = {
        "tensor_model_parallel_size": tp_size(),
        "activation_func": torch.nn.functional.gelu,
        "add_bias_linear": True,
        "attention_softmax_in_fp32": True,
        "params_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "transformer_impl": "local",
        "use_cpu_initialization": True,  # with the next line, memory that is never touched
        "perform_initialization": False,
    }
    return TransformerConfig(**usual | settings)


class NormThenLinear(ColumnParallelLinear):  # type: ignore[misc]
    """Has the names of Transformer Engine's fused layer, which are the only ones that the towers' loaders know."""

    def __init__(self, inputs: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(inputs, *args, **kwargs)
        self.layer_norm_weight = torch.nn.Parameter(torch.empty(inputs))
        self.layer_norm_bias = torch.nn.Parameter(torch.empty(inputs))
        self.norm = _LayerNorm()

    def forward(self, hidden: Tensor) -> Any:
        normed = self.norm(hidden, self.layer_norm_weight, self.layer_norm_bias, self.config.layernorm_epsilon)
        return super().forward(normed)


class _LayerNorm(torch.nn.Module):  # type: ignore[misc]
    """Has no weights of its own. It is a module so that its input and output can be compared."""

    def forward(self, hidden: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
        return torch.nn.functional.layer_norm(hidden, weight.shape, weight, bias, epsilon)
