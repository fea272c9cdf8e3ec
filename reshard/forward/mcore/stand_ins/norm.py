"""Zero-centred norms, which megatron-core leaves to Transformer Engine and Apex."""

import dataclasses
from typing import Any

import torch
from megatron.core.transformer.torch_norm import WrappedTorchNorm

from reshard.forward.tensors import Tensor


def adapt(spec: Any, config: Any, te: bool, first: int) -> None:
    for name, value in vars(spec).items():
        if value is WrappedTorchNorm:
            setattr(spec, name, _Norm)
        for part in value if isinstance(value, list) else [value]:
            if dataclasses.is_dataclass(type(part)):
                adapt(part, config, te, first)


def rms_norm(hidden: Tensor, weight: Tensor, config: Any) -> Tensor:
    scale = weight.float() + config.layernorm_zero_centered_gamma
    return torch.nn.functional.rms_norm(hidden.float(), scale.shape, scale, config.layernorm_epsilon).to(hidden.dtype)


class _Norm(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, config: Any, hidden_size: int, **options: Any) -> None:
        super().__init__()
        assert config.normalization == "RMSNorm", "a zero-centred LayerNorm needs Transformer Engine"
        self._config, self.weight = config, torch.nn.Parameter(torch.empty(hidden_size))

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self._config)
