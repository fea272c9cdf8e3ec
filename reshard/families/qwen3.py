"""Qwen3: a norm on each query and key head, whose size does not follow from the model's width."""

from reshard.engines import SGLANG, VLLM
from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.family import Family
from reshard.families.qwen2 import LATE_WINDOW
from reshard.loaders import BRIDGE, SLIME, SWIFT, VERL, alike

QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    fields=(
        *fields.sizes(max_positions=32768),
        fields.heads(kv_heads=32, head_dim=128),
        fields.rope(whole_head=True),
        LATE_WINDOW,
        *fields.attention_bias(),
        fields.fixed(qk_norm=True),
    ),
    names=names.DENSE,
    hard_coded={BRIDGE: (hard_coded.NO_SCALING_BUT_YARN,)},
    builds=alike(BRIDGE, SWIFT, SLIME, VERL),
    readings=(engine_keys.without_window(VLLM, SGLANG),),
)
