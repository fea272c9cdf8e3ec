"""Qwen2.5-VL: Qwen2, and a tower that is kept whole."""

import dataclasses

from reshard.families import fields
from reshard.families.family import Config, Field, Prefixes
from reshard.families.multimodal import Multimodal
from reshard.families.qwen2 import LATE_WINDOW, QWEN2
from reshard.vision import Shapes, WholeTower

PREFIXES = (Prefixes("model.", "", "visual."), Prefixes("model.language_model.", "", "model.visual."))


def linear(name: str, *shape: int) -> Shapes:
    yield f"{name}.weight", shape
    yield f"{name}.bias", shape[:1]


def patch_shape(config: Config, patch: int) -> tuple[int, ...]:
    given = {"in_channels": config.get("in_chans", 3), "temporal_patch_size": 2, "patch_size": patch, **config}
    names = ("hidden_size", "in_channels", "temporal_patch_size", "patch_size", "patch_size")
    return tuple(fields.count(given, name) for name in names)


def tower_sizes(config: Config) -> tuple[int, int, int, int, int]:
    """Depth, width, the MLP's width, the width of merged patches, and the output's."""
    hidden, ffn, out = (fields.count(config, k) for k in ("hidden_size", "intermediate_size", "out_hidden_size"))
    merged = hidden * fields.count({"spatial_merge_size": 2, **config}, "spatial_merge_size") ** 2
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


_TEXT = dataclasses.replace(
    QWEN2,
    fields=(
        *fields.sizes(max_positions=32768, norm_eps=1e-5),
        fields.heads(kv_heads=8),
        fields.rope(theta=1e6),
        LATE_WINDOW,
        fields.fixed(qkv_bias=True),
    ),
)

QWEN2_5_VL = Multimodal(
    "qwen2_5_vl",
    "Qwen2_5_VLForConditionalGeneration",
    text_key="text_config",
    language=lambda _: _TEXT,
    tower=(Field(lambda config, _: {"vision": WholeTower(tuple(_tower(config)))}, lambda arch: {}),),
    joint=(Field(_tied_by_either, lambda arch: {}),),
    prefixes=PREFIXES,
)
