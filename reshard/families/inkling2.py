"""Inkling 2: attention with relative logits, short convolutions, queries over earlier layers, and a tower."""

from typing import Any

from reshard.families import engine_keys, fields, names, towers
from reshard.families.family import Config, Family, Field, InMemory, Numbered, Outside, Prefixes
from reshard.families.multimodal import Multimodal
from reshard.loaders import BRIDGE, Build
from reshard.model import Arch
from reshard.vision import Shapes

_SLIDING = "relative.sliding_layers"
_LOCAL = "local_layer_ids"
# By field: the release's key, transformers' other key for it, and the default.
_SPELLED_TWICE = {
    "max_positions": ("model_max_length", "max_position_embeddings", 1048576),
    "experts": ("n_routed_experts", "num_local_experts", 384),
    "expert_ffn": ("intermediate_size", "moe_intermediate_size", 2304),
    "routed_scale": ("route_scale", "routed_scaling_factor", 8.0),
    "relative.window": ("sliding_window_size", "sliding_window", 1024),
    "relative.taps": ("sconv_kernel_size", "conv_kernel_size", 4),
}
# By key, the field that it must equal and its default.
_OF_SLIDING_HEADS = {
    "swa_num_attention_heads": ("heads", 48),
    "swa_num_key_value_heads": ("kv_heads", 8),
    "swa_head_dim": ("head_dim", 128),
}
# transformers computes only these, and Megatron Bridge needs them in the config.
_ONLY = {
    **dict.fromkeys(("use_value_norm_no_gamma", "attn_res_normalize_values", "use_gate_bias"), True),
    **dict.fromkeys(("q_bias", "o_bias", "pre_norm_pre_affine", "final_norm_pre_affine"), False),
    "n_shared_experts": 0,
}


def _either(field: str, name: str, other: str, default: Any) -> Field:
    def read(config: Config, known: Config) -> Config:
        if name in config and other in config and config[name] != config[other]:
            raise ValueError(f"{name} differs from {other}")
        return fields.key(field, name, other, default=default).read(config, known)

    return Field(read, lambda arch: {name: arch.get(field)})


def _read_sliding(config: Config, known: Config) -> Config:
    """transformers goes by layer_types, and Megatron Bridge and the engines by local_layer_ids."""
    if config.get(_LOCAL) is not None and tuple(sorted(config[_LOCAL])) != known[_SLIDING]:
        raise ValueError(f"{_LOCAL} differs from layer_types, or from five layers in six where there is none")
    for name, (field, default) in _OF_SLIDING_HEADS.items():
        if config.get(name, default) != known[field]:
            raise ValueError(f"{name} gives the sliding layers other heads than the rest have")
    return {"short_conv.taps": known["relative.taps"]}


def _write_sliding(arch: Arch) -> Config:
    heads = {name: arch.get(field) for name, (field, _) in _OF_SLIDING_HEADS.items()}
    return {_LOCAL: list(arch.get(_SLIDING)), **heads}


def _read_cap(config: Config, known: Config) -> Config:
    values = fields.cap(30.0).read(config, known)
    if not all(values.values()):
        raise ValueError("transformers cannot run this model without a final_logit_softcapping")
    return values


def _tower(config: Config, vision: Config, width: int) -> Shapes:
    hidden, grid, inner, channels = towers.sizes(
        vision, hidden_size=1024, posemb_grid_size=32, projection_hidden_dim=4096, num_channels=3
    )
    (ffn,) = towers.sizes(vision, intermediate_size=int(hidden * vision.get("mlp_ratio", 4)))
    (patch,) = towers.sizes(vision, native_patch_size=vision.get("patch_size", 20))
    (merge,) = towers.sizes(vision, adapter_merge_size=vision.get("spatial_merge_size", 2))
    yield from towers.weight("backbone.embeddings", "patch_embedding", hidden, channels * patch**2)
    yield "backbone.embeddings.position_embedding", (grid**2, hidden)
    yield "backbone.embeddings.class_embedding", (hidden,)
    yield "backbone.embeddings.cls_position_embedding", (hidden,)
    yield from towers.biased("backbone", "ln_pre", hidden)
    for layer in towers.layers("backbone.layers", vision, 23):
        yield from towers.biased(layer, "ln_1 ln_2", hidden)
        yield from towers.biased(f"{layer}.self_attn", "q_proj k_proj v_proj out_proj", hidden, hidden)
        yield from towers.mlp(layer, hidden, ffn, "mlp.c_fc", "mlp.c_proj")
        yield f"{layer}.ls_1.gamma", (hidden,)
        yield f"{layer}.ls_2.gamma", (hidden,)
    projection = towers.biased if vision.get("projector_bias") else towers.weight
    yield from projection("", "proj_in", inner, merge**2 * hidden)
    yield from projection("", "proj_out", width, inner)


# By logical tensor, its key in the release and in transformers' state dict.
_IN_ATTENTION = {
    "q": ("wq_du.weight", "q_proj.linear.weight"),
    "k": ("wk_dv.weight", "k_proj.linear.weight"),
    "v": ("wv_dv.weight", "v_proj.linear.weight"),
    "q_scale": ("q_l2_clip.scale", "q_proj.norm.scale"),
    **{f"{x}_conv": (f"{x}_sconv.weight", f"{x}_proj.sconv.conv1d.weight") for x in "kv"},
    **{f"{x}_fixed_taps": (f"{x}_sconv.static_w", f"{x}_proj.sconv.static_weight") for x in "kv"},
    **{f"{x}_token_taps": (f"{x}_sconv.weight_proj", f"{x}_proj.sconv.weight_proj.weight") for x in "kv"},
    "distance": ("wr_du.weight", "relative_position_bias.linear.weight"),
    "distance_scale": ("rel_l2_clip.scale", "relative_position_bias.norm.scale"),
    "distance_table": ("rel_logits_proj.proj", "relative_position_bias.proj"),
    "sink": ("attn_sink_proj.weight", "sink_proj.weight"),
    "gate": ("gate_attn.weight", "o_proj.gate_proj.weight"),
    "out": ("wo_ud.weight", "o_proj.linear.weight"),
}
_KEYS: dict[str, tuple[str | Outside, str | Outside]] = {
    **{f"attn.{name}": (f"attn.{key}", f"self_attn.{loaded}") for name, (key, loaded) in _IN_ATTENTION.items()},
    **{f"{x}_input_norm": (f"{x}_input_norm.weight", f"{x}_input_layernorm.weight") for x in "qkv"},
    "attn_norm": ("attn_norm.weight", "input_layernorm.weight"),
    "mlp_norm": ("mlp_norm.weight", "post_attention_layernorm.weight"),
    "attn_conv": ("attn_sconv.weight", "post_attention_convolution.conv1d.weight"),
    "mlp_conv": ("mlp_sconv.weight", "post_mlp_convolution.conv1d.weight"),
    "router.score_bias": ("mlp.gate.bias", "mlp.gate.e_score_correction_bias"),
    "attn_query": (Outside("{body}attn_res.attn_queries.{layer}", first=1), "attention_input.query"),
    "mlp_query": (Outside("{body}attn_res.mlp_queries.{layer}"), "mlp_input.query"),
    "output_query": (Outside("{body}attn_res.output_query"), Outside("{body}final_input.query")),
    "embed_norm": ("{body}embed_norm.weight", "{body}embed_tokens.embed_norm.weight"),
}
_RENAMES = {
    r"^model\.llm\.unembed\.": "lm_head.",
    r"^model\.llm\.embed\.": "model.llm.embed_tokens.",
    r"^model\.llm\.": "model.language_model.",
    r"^model\.visual\.(backbone\.)?": "model.vision_tower.",
    r"\.position_embedding$": ".position_embedding.weight",
    r"\.ln_pre\.": ".pre_layernorm.",
    r"\.ln_1\.": ".layernorm_before.",
    r"\.ln_2\.": ".layernorm_after.",
    r"\.c_fc\.": ".fc1.",
    r"\.c_proj\.": ".fc2.",
    r"\.ls_([12])\.gamma$": r".lambda_\1",
    r"\.proj_in\.": ".merger.linear_1.",
    r"\.proj_out\.": ".merger.linear_2.",
}

_HEAT_AFTER = fields.key("relative.heat_after", "log_scaling_n_floor", default=128000.0)
_TEXT = Family(
    "inkling2_text",
    "Inkling2ForCausalLM",
    fields=(
        *fields.sizes(max_positions=1048576, dense=False),
        fields.heads(kv_heads=8, head_dim=128),
        *(_either(field, *spelling) for field, spelling in _SPELLED_TWICE.items()),
        fields.marked_layers(_SLIDING, "hybrid_sliding", lambda i, _: (i + 1) % 6, "hybrid"),
        Field(_read_sliding, _write_sliding),
        *fields.keys(
            top_k=("num_experts_per_tok", 8),
            relative__size=("d_rel", 16),
            relative__extent=("rel_extent", 1024),
            relative__key_clip=("qk_l2_clip_threshold", 22.627416997969522),
            relative__clip=("rel_l2_clip_threshold", 8.0),
            relative__heat=("log_scaling_alpha", 0.1),
            residual_queries__span=("n_layers_per_attn_res_block", 6),
            constants__gate_cap=("mlp_gate_softcap", 4.0),
            constants__up_cap=("mlp_up_softcap", 25.0),
            constants__scored_tokens=("unpadded_vocab_size", 200058),
        ),
        # Megatron Bridge saves a float, and transformers takes only a whole number.
        _HEAT_AFTER._replace(write=lambda arch: {"log_scaling_n_floor": int(arch.get("relative.heat_after"))}),
        Field(_read_cap, fields.cap(30.0).write),
        fields.EVERY_LAYER_SPARSE,
        fields.fixed(scoring="sigmoid", score_bias=True),
        *(fields.only(name, value) for name, value in _ONLY.items()),
        *fields.assumed(scoring_func="sigmoid", hidden_act="silu", tie_word_embeddings=False, loop_config=None),
    ),
    names={
        **{name: key for name, (key, _) in _KEYS.items()},
        **names.fused_experts("mlp.experts.w13_weight", "mlp.experts.w2_weight", interleaved=True),
        "router": "mlp.gate.weight",
    },
    in_memory=InMemory(_RENAMES, {**{name: key for name, (_, key) in _KEYS.items()}, **names.IN_MEMORY}),
    numbered=Numbered(lambda arch: arch.layers, "the layers and the output each weigh those before them", whole=True),
    readings=(
        engine_keys.key(_LOCAL, lambda arch: list(arch.get(_SLIDING)), absent=[]),
        engine_keys.key("intermediate_size", lambda arch: arch.expert_ffn, absent=2304),
        engine_keys.key("sconv_kernel_size", lambda arch: arch.get("relative.taps"), absent=4),
        engine_keys.usually(lambda arch: {"text_hidden_size": arch.hidden})._replace(tower=True),
    ),
)

INKLING2 = Multimodal(
    "inkling2",
    "Inkling2ForConditionalGeneration",
    text_key="text_config",
    language=lambda _: _TEXT,
    tower=(
        fields.for_images(num_attention_heads=16, hidden_act="gelu", layer_norm_eps=1e-5, temporal_patch_size=2),
        fields.for_images(rope_parameters=None),
        fields.ignored("text_hidden_size"),  # the tensors prove it
    ),
    joint=(towers.whole(_tower), fields.ignored("mtp_config")),  # that is of a draft model, in a file of its own
    prefixes=(Prefixes("model.llm.", "", "model.visual.", embed="{body}embed.weight", output="{body}unembed.weight"),),
    builds=(
        Build(
            BRIDGE,
            hybrid=True,
            tower="vision.",
            language="",
            saved_as="Inkling2ModelConfig",
            own_settings="inkling2_compile_ops",
        ),
    ),
)
