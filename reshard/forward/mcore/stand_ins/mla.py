"""Latent attention without Transformer Engine, and without a query rank."""

from typing import Any

from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention


def adapt(spec: Any, config: Any, te: bool, first: int) -> None:
    for layer in spec.layer_specs:
        if not te:
            layer.submodules.self_attention.submodules.core_attention = _CoreAttention
        if omits_query_norm(config):
            layer.submodules.self_attention.module = _PlainQueryAttention


def omits_query_norm(config: Any) -> bool:
    """Where latent attention has no query rank, 0.21 insists on a norm that neither 0.16 nor any model has."""
    insists = hasattr(MLASelfAttention, "_resolve_qk_norm_config")
    return insists and config.multi_latent_attention and config.q_lora_rank is None


class _PlainQueryAttention(MLASelfAttention):  # type: ignore[misc]
    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        """Takes the spec at its word."""
        return dict(vars(submodules))


class _CoreAttention(DotProductAttention):  # type: ignore[misc]
    """Latent attention passes two sizes that only Transformer Engine takes. kv_channels stands for the second."""

    def __init__(self, *args: Any, k_channels: Any = None, v_channels: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
