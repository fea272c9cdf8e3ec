"""GLM-4.5V and 4.6V: GLM-4.5 without MTP layers, and a tower that is kept whole."""

from reshard.families import engine_keys, fields, hard_coded, names, towers
from reshard.families.deepseek_v2 import ROUTED_EXPERTS, SHARED_NAMES
from reshard.families.deepseek_v3 import SIGMOID_NAMES
from reshard.families.family import Config, Family, Field, Prefixes
from reshard.families.multimodal import Multimodal
from reshard.families.qwen2_5_vl import TIED_BY_EITHER, mrope, patch_shape, tower_settings
from reshard.loaders import BRIDGE, CORE, SWIFT, Build, listing_layers
from reshard.vision import Shapes

_SECTIONS = [8, 12, 12]  # the published model's


def _tower(config: Config, vision: Config, width: int) -> Shapes:
    """Its MLPs are as wide as its output. intermediate_size is the merger's."""
    hidden, inner, out = towers.sizes(vision, hidden_size=1536, intermediate_size=13696, out_hidden_size=4096)
    image, patch, merge = towers.sizes(vision, image_size=336, patch_size=14, spatial_merge_size=2)
    qkv = towers.biased if vision.get("attention_bias") else towers.weight
    yield from towers.biased("patch_embed", "proj", *patch_shape(vision, patch))
    yield from towers.weight("", "post_conv_layernorm", hidden)
    yield from towers.weight("embeddings", "position_embedding", (image // patch) ** 2, hidden)
    for block in towers.layers("blocks", vision, 24, "depth"):
        yield from towers.weight(block, "norm1 norm2", hidden)
        yield from qkv(block, "attn.qkv", 3 * hidden, hidden)
        yield from towers.weight(block, "attn.proj", hidden, hidden)
        yield from towers.weight(block, "mlp.gate_proj mlp.up_proj", out, hidden)
        yield from towers.weight(block, "mlp.down_proj", hidden, out)
    yield from glm_merger(hidden, out, merge, inner)


def glm_merger(hidden: int, out: int, merge: int, inner: int) -> Shapes:
    """What follows the blocks of GLM's towers."""
    yield from towers.weight("", "post_layernorm", hidden)
    yield from towers.biased("", "downsample", out, hidden, merge, merge)
    yield from towers.weight("merger", "proj", out, out)
    yield from towers.biased("merger", "post_projection_norm", out)
    yield from towers.weight("merger", "gate_proj up_proj", inner, out)
    yield from towers.weight("merger", "down_proj", out, inner)


def _sections_fit(config: Config, known: Config) -> Config:
    """Proportional RoPE has frequencies for the whole head, whatever its fraction."""
    fraction = 1 if known["rope_scaling"].get("rope_type") == "proportional" else known["rope_fraction"]
    frequencies = int(known["head_dim"] * fraction) // 2
    if sum(known["image_settings"]["mrope_section"]) != frequencies:
        raise ValueError(f"mrope_section must share out the {frequencies} frequencies of a head")
    return {}


_TEXT = Family(
    "glm4v_moe_text",
    "Glm4vMoeTextModel",
    fields=(
        *fields.sizes(max_positions=65536, norm_eps=1e-5),
        fields.heads(kv_heads=8),
        fields.rope(fraction=0.5),
        mrope(_SECTIONS),
        Field(_sections_fit, lambda arch: {}),
        fields.key("qkv_bias", "attention_bias", default=True),
        fields.only("use_qk_norm", False),  # transformers has no such norms here, and the other tools would add them
        *ROUTED_EXPERTS,
        fields.shared_experts(1),
        fields.fixed(scoring="sigmoid", score_bias=True),
        fields.dense_first(1),
        *fields.keys(
            normalise_top_k=("norm_topk_prob", True),
            routed_scale=("routed_scaling_factor", 1.0),
            groups=("n_group", 1),
            top_groups=("topk_group", 1),
        ),
        fields.ignored(fields.MTP_KEY),
    ),
    names={**SHARED_NAMES, "router.score_bias": SIGMOID_NAMES["router.score_bias"]},
    other_names=(names.IN_MEMORY,),
    hard_coded={
        BRIDGE: (
            hard_coded.mrope_section(_SECTIONS),
            hard_coded.UNSCALED_ROPE,
            hard_coded.NO_GROUPS,
            hard_coded.ONE_SHARED_EXPERT,
            hard_coded.SILU,
            hard_coded.UNTIED,
        )
    },
    readings=engine_keys.needed(use_qk_norm=False),
)

GLM4V_MOE = Multimodal(
    "glm4v_moe",
    "Glm4vMoeForConditionalGeneration",
    text_key="text_config",
    language=lambda _: _TEXT,
    tower=tower_settings(num_heads=12, hidden_act="silu", rms_norm_eps=1e-5),
    joint=(towers.whole(_tower), TIED_BY_EITHER),
    prefixes=(Prefixes("model.language_model.", "", "model.visual."),),
    builds=listing_layers(
        Build(BRIDGE, tower="visual.", saved_as="GLM45VModelProvider"), Build(CORE, tower="visual."), Build(SWIFT)
    ),
)
