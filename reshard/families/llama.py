"""Llama 2 and 3.x, and the models that reuse their config."""

from reshard.families import fields, names
from reshard.families.family import Family
from reshard.loaders import BRIDGE, SLIME, SWIFT, VERL, alike

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    fields=(
        *fields.sizes(max_positions=2048),
        fields.heads(),
        fields.rope(whole_head=True),
        *fields.attention_bias(),
        fields.key("mlp_bias", "mlp_bias", default=False),
        fields.ignored("is_llama_config", "rope_interleaved"),  # left by nanotron's converter
    ),
    names=names.DENSE,
    builds=alike(BRIDGE, SWIFT, SLIME, VERL),
)
