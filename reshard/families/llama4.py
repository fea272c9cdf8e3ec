"""Llama 4: one expert a token beside a shared one, layers without RoPE, and a tower that is kept whole."""

from reshard.engines import SGLANG
from reshard.families import engine_keys, fields, names, towers
from reshard.families.family import Config, Family, Field, Prefixes
from reshard.families.multimodal import Multimodal
from reshard.loaders import CORE, SWIFT, Build
from reshard.model import Arch
from reshard.vision import Shapes


def _read_layers(config: Config, known: Config) -> Config:
    layers = range(known["layers"])
    every = config.get("no_rope_layer_interval", 4)
    step = config.get("interleave_moe_layer_step", 1)
    turned = config.get("no_rope_layers") or [(i + 1) % every for i in layers]
    sparse = config.get("moe_layers")
    if len(turned) < len(layers):
        raise ValueError("no_rope_layers has fewer entries than there are layers")
    if sparse is None:
        sparse = [i for i in layers if (i + 1) % step == 0]
    values: dict[str, object] = {
        "gqa.no_rope": tuple(i for i in layers if not turned[i]),  # the key's name says the opposite of its marks
        "moe_layers": tuple(i for i in layers if i in sparse),
    }
    if not config.get("attn_temperature_tuning", True):
        values |= {"constants.heat_after": 0, "constants.heat": 0.0}
    return values


def _write_layers(arch: Arch) -> Config:
    turned = [int(i not in arch.get("gqa.no_rope")) for i in range(arch.layers)]
    heated = bool(arch.get("constants.heat_after"))
    return {"no_rope_layers": turned, "moe_layers": list(arch.moe_layers), "attn_temperature_tuning": heated}


def _tower(config: Config, vision: Config, width: int) -> Shapes:
    hidden, ffn, image, patch, channels = towers.sizes(
        vision, hidden_size=768, intermediate_size=5632, image_size=448, patch_size=14, num_channels=3
    )
    first, second, out = towers.sizes(
        vision, projector_input_dim=4096, projector_output_dim=4096, vision_output_dim=7680
    )
    yield "vision_model.class_embedding", (hidden,)
    yield "vision_model.positional_embedding_vlm", ((image // patch) ** 2 + 1, hidden)
    yield from towers.weight("vision_model", "patch_embedding.linear", hidden, channels * patch**2)
    yield from towers.biased("vision_model", "layernorm_pre layernorm_post", hidden)
    for layer in towers.layers("vision_model.model.layers", vision, 34):
        yield from towers.biased(layer, "input_layernorm post_attention_layernorm", hidden)
        yield from towers.biased(f"{layer}.self_attn", "q_proj k_proj v_proj o_proj", hidden, hidden)
        yield from towers.mlp(layer, hidden, ffn)
    yield from towers.weight("vision_model.vision_adapter.mlp", "fc1", first, ffn)
    yield from towers.weight("vision_model.vision_adapter.mlp", "fc2", second, second)
    yield from towers.weight("multi_modal_projector", "linear_1", width, out)


_BY_EXPERT = names.mlp("experts", "feed_forward.experts.{}")
_TEXT = Family(
    "llama4_text",
    "Llama4ForCausalLM",
    fields=(
        *fields.sizes(max_positions=131072, norm_eps=1e-5),
        fields.heads(kv_heads=8, head_dim=128),
        fields.rope(theta=500000.0, whole_head=True),
        *fields.attention_bias(),
        *fields.keys(
            ffn="intermediate_size_mlp",
            expert_ffn="intermediate_size",
            shared_ffn="intermediate_size",
            experts="num_local_experts",
            top_k="num_experts_per_tok",
            gqa__l2_norm=("use_qk_norm", True),
            constants__heat_after=("floor_scale", 8192),
            constants__heat=("attn_scale", 0.1),
        ),
        fields.nullable("constants.chunk", "attention_chunk_size", 8192),
        Field(_read_layers, _write_layers),
        fields.fixed(scoring="sigmoid", normalise_top_k=False, gqa__interleaved=True, moe__scales_input=True),
        fields.ignored("layer_types"),  # which follows no_rope_layers
    ),
    names={
        **names.DENSE,
        **names.mlp("mlp", "feed_forward"),
        **names.mlp("shared", "feed_forward.shared_expert"),
        **names.fused_experts("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj", transposed=True),
        "router": "feed_forward.router.weight",
    },
    other_names=(_BY_EXPERT,),
    names_by_method={"compressed-tensors": _BY_EXPERT},
    readings=(
        engine_keys.interval(
            "interleave_moe_layer_step", lambda arch: arch.moe_layers, "experts", engine_keys.BOTH, absent=1
        ),
        engine_keys.fixed(
            [SGLANG],
            lambda config, arch: list(arch.get("gqa.no_rope")) == engine_keys.every(4, arch),
            "leaves RoPE out of every fourth layer",
        ),
    ),
)

LLAMA4 = Multimodal(
    "llama4",
    "Llama4ForConditionalGeneration",
    text_key="text_config",
    language=lambda _: _TEXT,
    tower=(
        fields.for_images(num_attention_heads=16, hidden_act="gelu", norm_eps=1e-5, pixel_shuffle_ratio=0.5),
        fields.for_images(rope_parameters=None, rope_theta=10000, vision_feature_select_strategy="default"),
        fields.ignored("multi_modal_projector_bias", "projector_dropout", "vision_feature_layer"),
    ),
    joint=(towers.whole(_tower),),
    prefixes=(Prefixes("language_model.model.", "language_model."),),
    builds=(Build(SWIFT, tower="visual."), Build(CORE, tower="visual.")),
)
