"""Qwen2 and Qwen2.5: biases on q, k and v."""

from reshard.engines import SGLANG
from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.family import Family
from reshard.loaders import BRIDGE, SLIME, SWIFT, VERL, alike

LATE_WINDOW = fields.window(4096, "use_sliding_window", lambda i, config: i >= config.get("max_window_layers", 28))

QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    fields=(
        *fields.sizes(max_positions=32768),
        fields.heads(kv_heads=32),
        fields.rope(whole_head=True),
        LATE_WINDOW,
        fields.fixed(qkv_bias=True),
    ),
    names=names.DENSE,
    hard_coded={BRIDGE: (hard_coded.NO_SCALING_BUT_YARN,)},
    builds=alike(BRIDGE, SWIFT, SLIME, VERL),
    readings=(engine_keys.without_window(SGLANG),),
)
