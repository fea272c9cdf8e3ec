"""OLMoE: Qwen3-MoE with norms over all heads."""

from reshard.engines import SGLANG
from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.family import Config, Family
from reshard.loaders import BRIDGE, SWIFT, Build
from reshard.model import Arch

_SGLANG_EPSILON = 1e-5


def _has_small_epsilon(config: Config, arch: Arch) -> bool:
    """An epsilon below SGLang's changes the logits by about a thousandth, which is less than bf16 does."""
    return arch.norm_eps <= _SGLANG_EPSILON


_EPSILON = engine_keys.fixed([SGLANG], _has_small_epsilon, f"takes rms_norm_eps to be {_SGLANG_EPSILON}")

OLMOE = Family(
    "olmoe",
    "OlmoeForCausalLM",
    fields=(
        *fields.sizes(max_positions=4096, norm_eps=1e-5),
        fields.heads(),
        fields.rope(whole_head=True),
        *fields.attention_bias(),
        *fields.uniform_experts(),
        fields.key("normalise_top_k", "norm_topk_prob", default=False),
        fields.fixed(qk_norm=True, gqa__wide_norm=True),
        fields.only("clip_qkv", None),
    ),
    names=names.MOE,
    other_names=(names.IN_MEMORY,),
    hard_coded={BRIDGE: (hard_coded.UNTIED, hard_coded.NO_SCALING_BUT_YARN)},
    builds=(Build(BRIDGE, saved_as="olmoe_layer_spec", own_settings="transformer_layer_spec"), Build(SWIFT)),
    readings=(_EPSILON._replace(by_design=True),),
)
