"""Latent attention without Transformer Engine, and without a query rank."""

from typing import Any

from megatron.core.transformer.multi_latent_attention import MLASelfAttention

from reshard.forward.rank.mcore.stand_ins.layers import CoreAttention


def adapt(spec: Any, config: Any, te: bool, first: int) -> None:
    for layer in spec.layer_specs if not config.experimental_attention_variant else ():
        if not te:
            layer.submodules.self_attention.submodules.core_attention = CoreAttention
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
