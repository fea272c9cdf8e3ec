"""Compressed attention without the Hadamard kernel, which takes bf16 only, and without a mask: it is causal itself."""

from typing import Any

from megatron.core.transformer.experimental_attention_variant import csa

_FORWARD = csa.CompressedSparseAttention.forward


def install() -> None:
    csa.rotate_activation = lambda heads: heads  # it turns queries and keys alike, which changes no score
    csa.CompressedSparseAttention.forward = _unmasked


def _unmasked(self: Any, query: Any, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
    return _FORWARD(self, query, key, value, None, *args, **kwargs)
