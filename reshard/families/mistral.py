"""Mistral: Llama with a sliding window."""

from reshard.families import fields, names
from reshard.families.family import Family

MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    fields=(*fields.sizes(max_positions=131072), fields.heads(kv_heads=8), fields.rope(), fields.window(4096)),
    names=names.DENSE,
)
