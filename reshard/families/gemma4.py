"""Gemma 4 with experts: full layers whose keys are their values, a dense MLP beside the experts, and a tower."""

from reshard.families import engine_keys, fields, names, towers
from reshard.families.family import Config, Family, Field, NoFamilyError, Prefixes
from reshard.families.gemma3 import GEMMA
from reshard.families.multimodal import Multimodal
from reshard.loaders import BRIDGE, Build
from reshard.vision import Shapes


def _has_experts(config: Config, _: Config) -> Config:
    if not config.get("enable_moe_block"):
        raise NoFamilyError(
            "Megatron Bridge has other modules for a Gemma 4 without experts, and nothing has judged those."
        )
    return {}


def _full_layers(config: Config, known: Config) -> Config:
    """transformers 5 keeps their sizes layer by layer."""
    layers = [config["per_layer_config"][layer] for layer in config.get("per_layer_config") or ()]
    sizes = {(layer.get("head_dim"), layer.get("num_key_value_heads")) for layer in layers}
    if len(sizes) > 1 or known["layers"] - 1 in known["window_layers"]:
        raise ValueError("the full layers must be alike, and the last layer one of them")
    size, heads = sizes.pop() if sizes else (None, None)
    if not heads and known["sliding.keys_are_values"]:
        heads = known["sliding.full_kv_heads"]
    return {
        "sliding.full_head_dim": size or known["sliding.full_head_dim"],
        "sliding.full_kv_heads": heads or known["kv_heads"],
    }


def _causal(config: Config, known: Config) -> Config:
    return {"causal": known["causal"] and config.get("use_bidirectional_attention") != "all"}


def _tower(config: Config, vision: Config, width: int) -> Shapes:
    hidden, ffn, size, patch = towers.sizes(vision, hidden_size=768, intermediate_size=3072, head_dim=64, patch_size=16)
    heads, groups, places = towers.sizes(
        vision, num_attention_heads=12, num_key_value_heads=12, position_embedding_size=10240
    )
    yield from towers.weight("vision_tower.patch_embedder", "input_proj", hidden, 3 * patch**2)
    yield "vision_tower.patch_embedder.position_embedding_table", (2, places, hidden)
    for layer in towers.layers("vision_tower.encoder.layers", vision, 16):
        yield from towers.weight(layer, "input_layernorm post_attention_layernorm", hidden)
        yield from towers.weight(layer, "pre_feedforward_layernorm post_feedforward_layernorm", hidden)
        yield from towers.weight(f"{layer}.self_attn", "q_norm k_norm", size)
        yield from towers.weight(f"{layer}.self_attn", "q_proj.linear", heads * size, hidden)
        yield from towers.weight(f"{layer}.self_attn", "k_proj.linear v_proj.linear", groups * size, hidden)
        yield from towers.weight(f"{layer}.self_attn", "o_proj.linear", hidden, heads * size)
        yield from towers.weight(f"{layer}.mlp", "gate_proj.linear up_proj.linear", ffn, hidden)
        yield from towers.weight(f"{layer}.mlp", "down_proj.linear", hidden, ffn)
    if vision.get("standardize"):
        yield from ((name, (hidden,)) for name in _STANDARD)
    yield from towers.weight("embed_vision", "embedding_projection", width, hidden)


_STANDARD = ("vision_tower.std_bias", "vision_tower.std_scale")
_TEXT = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    fields=(
        *GEMMA,
        fields.rope_by_kind(
            {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}, {"rope_theta": 1e4}
        ),
        fields.window(512, layers=lambda i, config: (i + 1) % 6 > 0 and i + 1 < config["num_hidden_layers"]),
        Field(_has_experts, lambda arch: {"enable_moe_block": True}),
        *fields.keys(
            experts="num_experts",
            top_k="top_k_experts",
            expert_ffn="moe_intermediate_size",
            shared_ffn="intermediate_size",
            sliding__keys_are_values=("attention_k_eq_v", False),
            sliding__full_head_dim=("global_head_dim", 512),
            sliding__full_kv_heads=("num_global_key_value_heads", 0),
        ),
        Field(_full_layers, lambda arch: {}),
        fields.EVERY_LAYER_SPARSE,
        fields.fixed(attention_scale=1.0, parallel_moe__on=True),
        *(fields.only(name, 0) for name in ("hidden_size_per_layer_input", "num_kv_shared_layers")),
        Field(_causal, lambda arch: {}),
        fields.for_images(use_bidirectional_attention=None),
        fields.ignored("use_double_wide_mlp", "vocab_size_per_layer_input"),  # of the two parts refused above
    ),
    names={
        **names.DENSE,
        **names.SANDWICH,
        **names.mlp("shared", "mlp"),
        **names.fused_experts("experts.gate_up_proj", "experts.down_proj"),
        "mlp_norm": "pre_feedforward_layernorm_2.weight",
        "shared_norm": "pre_feedforward_layernorm.weight",
        "shared_post_norm": "post_feedforward_layernorm_1.weight",
        "routed_post_norm": "post_feedforward_layernorm_2.weight",
        "router": "router.proj.weight",
        "router.input_scale": "router.scale",
        "router.expert_scale": "router.per_expert_scale",
        "layer_scale": "layer_scalar",
    },
    readings=(engine_keys.SOME_LAYER_SLIDES,),
)

GEMMA4 = Multimodal(
    "gemma4",
    "Gemma4ForConditionalGeneration",
    text_key="text_config",
    language=lambda _: _TEXT,
    tower=(
        fields.for_images(
            hidden_activation="gelu_pytorch_tanh", rms_norm_eps=1e-6, pooling_kernel_size=3, rope_parameters=None
        ),
        *fields.assumed(use_clipped_linears=False),
        fields.ignored("max_position_embeddings", "default_output_length", "global_head_dim"),
    ),
    joint=(towers.whole(_tower, _STANDARD), fields.ignored("audio_config", "vision_soft_tokens_per_image")),
    prefixes=(Prefixes("model.language_model.", "", "model."),),
    builds=(
        Build(  # its own router normalises the chosen scores
            BRIDGE,
            tower="",
            style="gemma4",
            saved_as="Gemma4VLModelConfig",
            own_settings="transformer_layer_spec moe_router_pre_softmax=True",
        ),
    ),
)
