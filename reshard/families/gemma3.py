"""Gemma 3's language model: norms on both sides of each block, and sliding layers with a RoPE of their own."""

from reshard.families import fields, names
from reshard.families.family import Config, Family, Field
from reshard.loaders import BRIDGE, Build

GEMMA = (
    *fields.sizes(max_positions=131072, tied=True),
    fields.heads(kv_heads=4, head_dim=256),
    fields.only("hidden_activation", "gelu_pytorch_tanh"),
    fields.only("attention_bias", False),
    Field(lambda *_: {"activation": "geglu"}, lambda arch: {"hidden_act": "gelu_pytorch_tanh"}),
    fields.fixed(qk_norm=True, sandwich__norms=("attn", "mlp")),
    fields.cap(0.0),
)


def _scale(config: Config, _: Config) -> Config:
    return {"attention_scale": float(config.get("query_pre_attn_scalar", 256)) ** -0.5}


GEMMA3_TEXT = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    fields=(
        *GEMMA,
        fields.rope_by_kind({"rope_theta": 1e6}, {"rope_theta": 1e4}, ("rope_theta", "rope_local_base_freq")),
        fields.window(4096, layers=lambda i, config: (i + 1) % config.get("sliding_window_pattern", 6) > 0),
        Field(
            _scale, lambda arch: {"query_pre_attn_scalar": round((arch.attention_scale or arch.head_dim**-0.5) ** -2)}
        ),
        fields.fixed(norm__zero_centered=True),
        *fields.assumed(attn_logit_softcapping=None, use_bidirectional_attention=False),
        fields.ignored("_sliding_window_pattern", "sliding_window_pattern"),
    ),
    names={**names.DENSE, **names.SANDWICH},
    builds=(
        Build(
            BRIDGE,
            style="gemma3",
            saved_as="Gemma3ModelProvider",
            own_settings="transformer_layer_spec is_vision_language=False",
        ),
    ),
)
