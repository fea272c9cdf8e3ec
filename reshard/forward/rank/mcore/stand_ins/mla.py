"""Latent attention without Transformer Engine, and without a query rank."""

from typing import Any

from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention

from reshard.forward.rank.mcore.stand_ins.layers import CoreAttention


def install() -> None:
    """0.21 makes its values contiguous with a Triton kernel, which needs a C compiler. torch gives the same copy."""
    vars(multi_latent_attention)["contiguous_rows"] = lambda rows: rows.contiguous()


def adapt(spec: Any, config: Any, te: bool, first: int) -> None:
    if config.experimental_attention_variant:  # which brings its own attention
        return
    for layer in spec.layer_specs:
        if not te:
            layer.submodules.self_attention.submodules.core_attention = CoreAttention
        if omits_query_norm(config):
            layer.submodules.self_attention.module = _PlainQueryAttention


def omits_query_norm(config: Any) -> bool:
    """Whether the check leaves out a norm that 0.21 adds where there is no query rank. No model has it."""
    insists = hasattr(MLASelfAttention, "_resolve_qk_norm_config")
    return insists and config.multi_latent_attention and config.q_lora_rank is None


class _PlainQueryAttention(MLASelfAttention):  # type: ignore[misc]
    def _resolve_qk_norm_config(self, submodules: Any) -> dict[str, Any]:
        """Takes the spec at its word."""
        return dict(vars(submodules))
