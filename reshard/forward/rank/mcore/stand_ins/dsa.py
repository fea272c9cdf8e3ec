"""DeepSeek sparse attention without sequence parallelism, and in a GPTModel without Transformer Engine."""

import copy
import dataclasses
from typing import Any

import torch
from megatron.core.transformer.experimental_attention_variant import dsa
from megatron.core.transformer.experimental_attention_variant.absorbed_mla import AbsorbedMLASelfAttention
from torch.overrides import TorchFunctionMode

from reshard.forward.rank.mcore.stand_ins.layers import hybrid_spec

_BUILD = AbsorbedMLASelfAttention.__init__
_POOL = dsa._kpool_compress_keys


def install() -> None:
    AbsorbedMLASelfAttention.__init__ = _build_for_whole_sequences
    # Megatron's own takes the layer's weight and does not call it, which leaves nothing to watch.
    dsa._dsa_weights_projection_fp32 = lambda hidden, indexer: indexer.linear_weights_proj(hidden)[0].float()
    dsa._kpool_compress_keys = _pool_unrounded


def adapt(spec: Any, config: Any, te: bool, first: int) -> None:
    attention = hybrid_spec(config, te).submodules.dsa_layer.submodules.self_attention  # the same in both classes
    for index, layer in enumerate(spec.layer_specs):
        parts = dataclasses.replace(layer.submodules, self_attention=attention)
        spec.layer_specs[index] = dataclasses.replace(layer, submodules=parts)


def _build_for_whole_sequences(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """With TP it asserts sequence parallelism in two places, though all its steps have a branch without."""
    config.sequence_parallel = True
    try:
        _BUILD(self, config, *args, **kwargs)
    finally:
        config.sequence_parallel = False
    for module in self.modules():
        if hasattr(module, "sequence_parallel"):
            module.sequence_parallel = False
    self.config = copy.copy(config)
    self.config.tensor_model_parallel_size = 1  # its forward pass reads this only for that assertion


def _pool_unrounded(*args: Any) -> Any:
    """Megatron rounds pooled keys to bf16 in any precision, which would tip near ties between tokens."""
    with _WithoutBf16():
        return _POOL(*args)


class _WithoutBf16(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rounds = func is torch.Tensor.to and args[-1] is torch.bfloat16
        return args[0] if rounds else func(*args, **(kwargs or {}))
