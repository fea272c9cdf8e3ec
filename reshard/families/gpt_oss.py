"""gpt-oss: attention sinks, biases everywhere, and experts stored transposed with gate and up interleaved."""

from reshard import gap_names
from reshard.engines import VLLM
from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.family import Config, Family, Field, HardCoded
from reshard.loaders import BRIDGE, SWIFT, VERL, alike
from reshard.model import Arch

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _even_layers_slide(config: Config, arch: Arch) -> bool:
    return config.get("sliding_window", 128) is None or arch.window_layers == tuple(range(0, arch.layers, 2))


_PUBLISHED_YARN = HardCoded(
    gap_names.ROPE_SCALING,
    lambda _, arch: {"beta_fast": 32.0, "beta_slow": 1.0, **arch.rope_scaling} == _YARN,
    "the published model's YaRN",
)
_EVEN_LAYERS_SLIDE = HardCoded(gap_names.LAYER_TYPES, _even_layers_slide, "a sliding window on each even layer")

GPT_OSS = Family(
    "gpt_oss",
    "GptOssForCausalLM",
    fields=(
        *fields.sizes(max_positions=131072, norm_eps=1e-5),
        fields.heads(kv_heads=8, head_dim=64),
        fields.rope(theta=150000.0, scaling=_YARN, whole_head=True),
        fields.window(128, layers=lambda i, _: i % 2 == 0),
        *fields.attention_bias(default=True),
        *fields.uniform_experts(),
        fields.fixed(sinks=True, router_bias=True, mlp_bias=True),
        Field(lambda *_: {"activation": "clamped_glu"}, lambda _: {"hidden_act": "silu"}),  # hidden_act is unused
        fields.key("glu_limit", "swiglu_limit", default=7.0),
        fields.only("swiglu_alpha", 1.702),
        fields.ignored("experts_per_token", "initial_context_length"),
    ),
    names={
        **names.DENSE,
        "attn.sinks": "self_attn.sinks",
        "router": "mlp.router.weight",
        **names.fused_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj", transposed=True, interleaved=True),
    },
    hard_coded={BRIDGE: (hard_coded.UNTIED, _PUBLISHED_YARN, _EVEN_LAYERS_SLIDE)},
    builds=alike(BRIDGE, SWIFT, VERL),
    readings=(
        engine_keys.fixed([VLLM], _even_layers_slide, "gives the sliding window to the even layers"),
        engine_keys.SOME_LAYER_SLIDES,
    ),
)
