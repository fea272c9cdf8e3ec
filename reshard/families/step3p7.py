"""Step-3.7: Step-3.5, and a tower that is kept whole."""

from reshard.families import fields, towers
from reshard.families.family import Config, InMemory, Prefixes
from reshard.families.multimodal import Multimodal
from reshard.families.renames import Split
from reshard.families.step3p5 import STEP3P5
from reshard.loaders import BRIDGE, Build
from reshard.vision import Shapes


def _size(vision: Config, release: str, name: str, default: int) -> int:
    """The release's key outranks transformers' own."""
    return fields.count(vision, release, default=fields.count(vision, name, default=default))


def _tower(config: Config, vision: Config, width: int) -> Shapes:
    hidden = _size(vision, "width", "hidden_size", 1536)
    ffn = int(hidden * vision.get("mlp_ratio", 8960 / 1536))
    image, patch, channels = towers.sizes(vision, image_size=728, patch_size=14, num_channels=3)
    yield from towers.weight("vision_model", "conv1", hidden, channels, patch, patch)
    yield "vision_model.positional_embedding", ((image // patch) ** 2, hidden)
    yield from towers.biased("vision_model", "ln_pre", hidden)
    depth = _size(vision, "layers", "num_hidden_layers", 47)
    for block in towers.layers("vision_model.transformer.resblocks", vision, depth, "layers"):
        yield from towers.biased(block, "ln_1 ln_2", hidden)
        yield f"{block}.attn.in_proj_weight", (3 * hidden, hidden)
        yield f"{block}.attn.in_proj_bias", (3 * hidden,)
        yield from towers.biased(block, "attn.out_proj", hidden, hidden)
        yield from towers.mlp(block, hidden, ffn, "mlp.c_fc", "mlp.c_proj")
        yield f"{block}.ls_1.gamma", (hidden,)
        yield f"{block}.ls_2.gamma", (hidden,)
    yield from towers.biased("vision_model", "vit_downsampler1", 2 * hidden, hidden, 3, 3)
    yield from towers.biased("vision_model", "vit_downsampler2", 4 * hidden, 2 * hidden, 3, 3)
    linear = towers.biased if config.get("projector_bias") else towers.weight
    yield from linear("", "vit_large_projector", width, 4 * hidden)


def _tower_heads(config: Config) -> int:
    return _size(config.get("vision_config") or {}, "heads", "num_attention_heads", 16)


_OWN = "transformer_layer_spec understand_projector_stride=2 projector_bias language_max_sequence_length"
_QKV = ("q_proj", "k_proj", "v_proj")
_RENAMES = {
    r"\.moe\.router_bias$": ".mlp.gate.e_score_correction_bias",
    r"\.share_expert\.": ".mlp.shared_experts.",
    r"\.vit_large_projector\.": ".multi_modal_projector.",
    r"\.conv1\.": ".embeddings.patch_embedding.",
    r"\.positional_embedding$": ".embeddings.position_embedding.weight",
    r"\.ln_pre\.": ".pre_layernorm.",
    r"\.vit_downsampler": ".downsampler",
    r"\.transformer\.resblocks\.": ".layers.",
    r"\.ls_(\d)\.gamma$": r".lambda_\1",
    r"\.ln_1\.": ".layernorm_before.",
    r"\.ln_2\.": ".layernorm_after.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
    r"\.attn\.": ".self_attn.",
    r"\.in_proj_": ".in_proj.",
}

STEP3P7 = Multimodal(
    "step3p7",
    "Step3p7ForConditionalGeneration",
    text_key="text_config",
    language=lambda _: STEP3P5,
    tower=(
        fields.for_images(heads=16, num_attention_heads=16, hidden_act="quick_gelu", layer_norm_eps=1e-5),
        fields.for_images(rope_parameters=None),
        *fields.assumed(use_cls_token=False, use_ln_pre=True, use_ln_post=False, use_abs_posemb=True, use_rope2d=True),
        *fields.assumed(pool_type="none", output_dim=None),
        fields.ignored("ls_init_value", "intermediate_size", "max_position_embeddings"),
    ),
    joint=(
        towers.whole(_tower),
        *fields.assumed(understand_projector_stride=2, vision_select_layer=-1),
        fields.ignored("image_token_len", "patch_token_len", "use_im_start_end"),  # the processor's
    ),
    prefixes=(Prefixes(), Prefixes("model.language_model.", "", "model.")),
    in_memory=InMemory(_RENAMES, splits=[Split("in_proj", _QKV, rotated=_QKV[:2], heads=_tower_heads)]),
    builds=(
        Build(
            BRIDGE,
            tower="",
            saved_as="build_step35_layer_spec",
            own_settings=_OWN,
            mtp=False,
            moved=(("vit_large_projector", "image_insert_embedding.align_projector"),),
        ),
    ),
)
