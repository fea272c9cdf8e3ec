"""Mistral: Llama with a sliding window."""

from reshard.engines import SGLANG
from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.family import Config, Family, Field
from reshard.loaders import BRIDGE, VERL, alike
from reshard.model import Arch

_EVERY_LAYER = fields.window(4096)
_LISTED_LAYERS = fields.window(4096, layers=lambda i, _: True)


def _write_window(arch: Arch) -> Config:
    """With layer_types, transformers builds its Ministral. So the key is written only where it is needed."""
    if len(arch.window_layers) in (0, arch.layers):
        return _EVERY_LAYER.write(arch)
    return _LISTED_LAYERS.write(arch)


MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    fields=(
        *fields.sizes(max_positions=131072),
        fields.heads(kv_heads=8),
        fields.rope(whole_head=True),
        Field(_LISTED_LAYERS.read, _write_window),
    ),
    names=names.DENSE,
    hard_coded={BRIDGE: (hard_coded.NO_SCALING_BUT_YARN,)},
    builds=alike(BRIDGE, VERL),
    readings=(engine_keys.without_window(SGLANG),),
)
