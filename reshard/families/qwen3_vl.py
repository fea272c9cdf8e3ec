"""Qwen3-VL, dense and MoE: Qwen3, and a tower that is kept whole."""

import dataclasses

from reshard.families import engine_keys, fields, names
from reshard.families.family import Config, Family, Field, Numbered, Served
from reshard.families.multimodal import Multimodal
from reshard.families.qwen2_5_vl import PREFIXES, linear, mrope, patch_shape, tower_settings, tower_sizes
from reshard.families.qwen2_moe import QWEN_EXPERTS
from reshard.families.qwen3 import QWEN3
from reshard.model import Arch
from reshard.vision import Shapes, WholeTower


def tower(config: Config, deep: int, cut: bool = False) -> WholeTower:
    """`deep` counts the mergers beside the last. `cut` says that some loader cuts it by TP."""
    return WholeTower(tuple(_shapes(config, deep)), fields.count(config, "num_heads", default=16) if cut else 0)


def _shapes(config: Config, deep: int) -> Shapes:
    depth, hidden, ffn, merged, out = tower_sizes(config)
    yield from linear("patch_embed.proj", *patch_shape(config, 16))
    positions = fields.count(config, "num_position_embeddings", default=2304)
    yield "pos_embed.weight", (positions, hidden)
    for block in (f"blocks.{i}" for i in range(depth)):
        yield from linear(f"{block}.norm1", hidden)
        yield from linear(f"{block}.norm2", hidden)
        yield from linear(f"{block}.attn.qkv", 3 * hidden, hidden)
        yield from linear(f"{block}.attn.proj", hidden, hidden)
        yield from linear(f"{block}.mlp.linear_fc1", ffn, hidden)
        yield from linear(f"{block}.mlp.linear_fc2", hidden, ffn)
    norm_widths = {"merger": hidden} | {f"deepstack_merger_list.{i}": merged for i in range(deep)}
    for merger, normed in norm_widths.items():
        yield from linear(f"{merger}.norm", normed)
        yield from linear(f"{merger}.linear_fc1", merged, merged)
        yield from linear(f"{merger}.linear_fc2", out, merged)


def _interleaved(config: Config, arch: Arch) -> Config:
    """transformers interleaves an image's axes in these families whatever the config says. The engines must be told."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(name) or {}
    if "mrope_section" not in rope:
        return {}
    return {name: {**rope, "mrope_interleaved": True}}


INTERLEAVED_MROPE = engine_keys.exactly(_interleaved)
_COMMON = (
    *fields.sizes(max_positions=128000),
    fields.rope(theta=500000.0, whole_head=True),
    mrope([24, 20, 20]),
    *fields.attention_bias(),
    fields.fixed(qk_norm=True),
)
_DEEPSTACK = Numbered(
    lambda arch: len(arch.image_settings.get("deepstack_visual_indexes") or ()),
    "the tower's deepstack features are added to the first layers by their numbers",
)
_DENSE = dataclasses.replace(
    QWEN3,
    fields=(*_COMMON, fields.heads(kv_heads=32, head_dim=128)),
    numbered=_DEEPSTACK,
    readings=(INTERLEAVED_MROPE,),
)

_SQUARE = "An expert's matrix is square, and transformers 5 would misread it transposed, as serving engines need it"


def _sparse(config: Config) -> Family:
    """The release stores the fused experts transposed, which is all that vLLM and SGLang load. Either way is read.

    transformers 5 tells the two apart by shape, so it would misread a square matrix that was written transposed.
    """
    text = config.get("text_config")
    if not isinstance(text, dict):
        text = {"hidden_size": 0, "moe_intermediate_size": 0}
    width = text.get("moe_intermediate_size")
    square = isinstance(width, int) and text.get("hidden_size") in (width, 2 * width)
    keys = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")
    written = names.fused_experts(*keys, transposed=not square)
    other = names.fused_experts(*keys, transposed=square)
    return dataclasses.replace(
        _DENSE,
        fields=(*_COMMON, fields.heads(kv_heads=16), *QWEN_EXPERTS, fields.fixed(normalise_top_k=True)),
        names={**names.MOE, **written},
        other_names=(other, names.MOE),
        readings=(INTERLEAVED_MROPE, engine_keys.EVERY_LAYER_SPARSE, *engine_keys.needed(norm_topk_prob=True)),
        served=Served(other, _SQUARE) if square else None,
    )


QWEN3_VL = Multimodal(
    "qwen3_vl",
    "Qwen3VLForConditionalGeneration",
    text_key="text_config",
    language=lambda _: _DENSE,
    tower=(
        Field(lambda c, _: {"vision": tower(c, len(c.get("deepstack_visual_indexes", (8, 16, 24))))}, lambda arch: {}),
        *tower_settings(hidden_act="gelu_pytorch_tanh", deepstack_visual_indexes=[8, 16, 24]),
    ),
    prefixes=PREFIXES[::-1],
)
QWEN3_VL_MOE = dataclasses.replace(
    QWEN3_VL, model_type="qwen3_vl_moe", architecture="Qwen3VLMoeForConditionalGeneration", language=_sparse
)
