"""Kimi-K2.5 to 2.7: Kimi-K2, and a tower that is kept whole."""

import math

from reshard.families import fields, towers
from reshard.families.deepseek_v3 import KIMI_K2
from reshard.families.family import Config, InMemory, Prefixes
from reshard.families.multimodal import Multimodal
from reshard.families.renames import Split
from reshard.loaders import BRIDGE, CORE, SWIFT, Build, listing_layers
from reshard.vision import Shapes


def _tower(config: Config, vision: Config, width: int) -> Shapes:
    def size(name: str, default: int, release: str = "vt_") -> int:
        return fields.count(vision, name, default=vision.get(release + name, default))  # the release's name for it

    hidden = size("hidden_size", 1152)
    ffn = size("intermediate_size", 4304)
    patch = size("patch_size", 14)
    merged = hidden * math.prod(vision.get("merge_kernel_size", (2, 2)))
    grid = (size(f"pos_emb_{side}", 64, "init_") for side in ("height", "width"))
    yield from towers.weight("vision_tower.patch_embed", "pos_emb", *grid, hidden)
    yield from towers.biased("vision_tower.patch_embed", "proj", hidden, 3, patch, patch)
    for block in towers.layers("vision_tower.encoder.blocks", vision, vision.get("vt_num_hidden_layers", 27)):
        yield from towers.biased(block, "norm0 norm1", hidden)
        yield from towers.biased(block, "wqkv", 3 * hidden, hidden)
        yield from towers.biased(block, "wo", hidden, hidden)
        yield from towers.mlp(block, hidden, ffn, "mlp.fc0", "mlp.fc1")
    yield from towers.biased("", "vision_tower.encoder.final_layernorm mm_projector.pre_norm", hidden)
    yield from towers.biased("mm_projector", "proj.0", merged, merged)
    yield from towers.biased("mm_projector", "proj.2", width, merged)


def _tower_heads(config: Config) -> int:
    """As transformers counts them. It does not read the release's key."""
    return fields.count(config.get("vision_config") or {}, "num_attention_heads", default=16)


_QKV = ("attn.q_proj", "attn.k_proj", "attn.v_proj")
_RENAMES = {
    r"\.encoder\.blocks\.": ".layers.",
    r"\.encoder\.final_layernorm\.": ".final_layernorm.",
    r"\.wo\.": ".attn.proj.",
    r"\.(fc|norm)1\.": r".\g<1>2.",
    r"\.(fc|norm)0\.": r".\g<1>1.",
    r"\.pos_emb\.weight": ".pos_emb.position_embeddings",
    r"\.proj\.0\.": ".in_proj.",
    r"\.proj\.2\.": ".out_proj.",
}

KIMI_K25 = Multimodal(
    "kimi_k25",
    "KimiK25ForConditionalGeneration",
    text_key="text_config",
    language=lambda _: KIMI_K2,
    tower=(
        fields.for_images(num_attention_heads=16, vt_num_attention_heads=16, hidden_act="gelu_pytorch_tanh"),
        fields.for_images(pos_emb_time=4, init_pos_emb_time=4, projector_ln_eps=1e-5, rope_parameters=None),
        *fields.assumed(merge_type="sd2_tpool", mm_projector_type="patchmerger", pos_emb_type="divided_fixed"),
        *fields.assumed(projector_hidden_act="gelu", video_attn_type="spatial_temporal"),
        fields.ignored("mm_hidden_size", "text_hidden_size"),
    ),
    joint=(
        towers.whole(_tower),
        fields.for_images(projection_layer_norm_eps=1e-5),
        fields.ignored("projection_hidden_size", "ignore_index", "use_unified_vision_chunk", "video_placeholder"),
    ),
    prefixes=(Prefixes("language_model.model.", "language_model."), Prefixes("model.language_model.", "", "model.")),
    in_memory=InMemory(_RENAMES, splits=[Split("wqkv", _QKV, rotated=_QKV[:2], heads=_tower_heads)]),
    resaved={r"(language_model(\.model)?)\.blocks\.": r"\1.layers.", r"\.encoder\.patch_embed\.": ".patch_embed."},
    builds=listing_layers(Build(BRIDGE, tower=""), Build(CORE, tower=""), Build(SWIFT, tower="visual.")),
)
