"""Qwen3-MoE: Qwen3's attention, and experts with no shared one."""

from reshard.engines import SGLANG
from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.family import Family
from reshard.families.qwen2_moe import QWEN_EXPERTS
from reshard.loaders import BRIDGE, SLIME, SWIFT, VERL, alike

QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    fields=(
        *fields.sizes(max_positions=32768),
        fields.heads(kv_heads=4),
        fields.rope(whole_head=True),
        fields.window(4096, "use_sliding_window"),
        *fields.attention_bias(),
        fields.fixed(qk_norm=True),
        fields.ignored("use_qk_norm"),
        *QWEN_EXPERTS,
    ),
    names=names.MOE,
    other_names=(names.IN_MEMORY,),
    hard_coded={BRIDGE: (hard_coded.NO_SCALING_BUT_YARN,)},
    builds=alike(BRIDGE, SWIFT, SLIME, VERL),
    readings=(engine_keys.EVERY_LAYER_SPARSE, engine_keys.without_window(SGLANG)),
)
