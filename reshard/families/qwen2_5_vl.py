"""Qwen2.5-VL: Qwen2, and a tower that is kept whole."""

import dataclasses
from typing import Any

from reshard.families import fields
from reshard.families.family import Config, Field, Prefixes
from reshard.families.multimodal import Multimodal
from reshard.families.qwen2 import QWEN2
from reshard.vision import Shapes, WholeTower

PREFIXES = (Prefixes("model.", "", "visual."), Prefixes("model.language_model.", "", "model.visual."))


def linear(name: str, *shape: int) -> Shapes:
    yield f"{name}.weight", shape
    yield f"{name}.bias", shape[:1]


def patch_shape(config: Config, patch: int) -> tuple[int, ...]:
    channels = fields.count(config, "in_channels", default=config.get("in_chans", 3))
    frames = fields.count(config, "temporal_patch_size", default=2)
    side = fields.count(config, "patch_size", default=patch)
    return fields.count(config, "hidden_size"), channels, frames, side, side


def mrope(sections: list[int]) -> Field:
    """How a head's frequencies are shared among an image's axes."""

    def read(config: Config, known: Config) -> Config:
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        given.get("mrope_interleaved")  # transformers goes by the family
        return fields.for_images(mrope_section=sections).read(given, known)

    return Field(read, fields.for_images(mrope_section=sections).write)


def tower_settings(num_heads: int = 16, **defaults: Any) -> tuple[Field, ...]:
    def read_rope(config: Config, known: Config) -> Config:
        given = config.get("rope_parameters") or {}
        given.get("rope_type")  # a tower has only one
        return fields.for_images(rope_theta=10000.0).read(given, known)

    return fields.for_images(num_heads=num_heads, **defaults), Field(read_rope, fields.for_images(rope_theta=0).write)


def tower_sizes(config: Config) -> tuple[int, int, int, int, int]:
    """Depth, width, the MLP's width, the width of merged patches, and the output's."""
    hidden, ffn, out = (fields.count(config, k) for k in ("hidden_size", "intermediate_size", "out_hidden_size"))
    merged = hidden * fields.count(config, "spatial_merge_size", default=2) ** 2
    return fields.count(config, "depth", most=fields.MAX_COUNT["layers"]), hidden, ffn, merged, out


def _tower(config: Config) -> Shapes:
    depth, hidden, ffn, merged, out = tower_sizes(config)
    yield "patch_embed.proj.weight", patch_shape(config, 14)
    for block in (f"blocks.{i}" for i in range(depth)):
        yield from ((f"{block}.norm{n}.weight", (hidden,)) for n in (1, 2))
        yield from linear(f"{block}.attn.qkv", 3 * hidden, hidden)
        yield from linear(f"{block}.attn.proj", hidden, hidden)
        yield from linear(f"{block}.mlp.gate_proj", ffn, hidden)
        yield from linear(f"{block}.mlp.up_proj", ffn, hidden)
        yield from linear(f"{block}.mlp.down_proj", hidden, ffn)
    yield "merger.ln_q.weight", (hidden,)
    yield from linear("merger.mlp.0", merged, merged)
    yield from linear("merger.mlp.2", out, merged)


def _tied_by_either(config: Config, known: Config) -> Config:
    return {"tied": known["tied"] or bool((config.get("text_config") or {}).get("tie_word_embeddings"))}


TIED_BY_EITHER = Field(_tied_by_either, lambda arch: {})
_TEXT = dataclasses.replace(
    QWEN2,
    fields=(
        *fields.sizes(max_positions=32768, norm_eps=1e-5),
        fields.heads(kv_heads=8),
        fields.rope(theta=1e6, whole_head=True),
        mrope([16, 24, 24]),
        fields.window(4096, "use_sliding_window", lambda i, config: i >= config.get("max_window_layers", 80)),
        fields.fixed(qkv_bias=True),
    ),
)

QWEN2_5_VL = Multimodal(
    "qwen2_5_vl",
    "Qwen2_5_VLForConditionalGeneration",
    text_key="text_config",
    language=lambda _: _TEXT,
    tower=(
        Field(lambda config, _: {"vision": WholeTower(tuple(_tower(config)))}, lambda arch: {}),
        *tower_settings(hidden_act="silu", window_size=112, fullatt_block_indexes=[7, 15, 23, 31], tokens_per_second=4),
        fields.ignored("spatial_patch_size"),
    ),
    joint=(TIED_BY_EITHER,),
    prefixes=PREFIXES,
)
