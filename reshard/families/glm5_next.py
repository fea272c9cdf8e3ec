"""GLM-5.3-Flash: Kimi delta attention in most layers, pooled sparse attention in the rest, and hyper-connections."""

import dataclasses

from reshard.engines import SGLANG
from reshard.families import engine_keys, fields, towers
from reshard.families.deepseek_v4 import STREAM_NAMES, STREAM_RENAMES, STREAMS
from reshard.families.deepseek_v32 import DEEPSEEK_V32, INDEXER
from reshard.families.family import Config, Field, Fused, InMemory, Prefixes, Reading
from reshard.families.glm4_moe_lite import ROUTING
from reshard.families.glm4v_moe import glm_merger
from reshard.families.glm_moe_dsa import SHARED_INDEXERS
from reshard.families.multimodal import Multimodal
from reshard.families.qwen2_5_vl import patch_shape
from reshard.loaders import BRIDGE, CORE, Build
from reshard.model import Arch
from reshard.vision import Shapes

_LINEAR = fields.keys(
    kda__count=("linear_num_heads", 64),
    kda__size=("linear_head_dim", 128),
    kda__taps=("linear_conv_kernel_dim", 4),
    kda__lower_bound=("linear_lower_bound", -5.0),
)
_NESTED = {
    "kda.count": "num_heads",
    "kda.size": "head_dim",
    "kda.taps": "short_conv_kernel_size",
    "kda.lower_bound": "gate_lower_bound",
}


def _nested(config: Config, known: Config) -> Config:
    """The release's keys outrank transformers' own."""
    given = config.get("linear_attn_config") or {}
    fields.ignored("kda_layers", "full_attn_layers").read(given, known)
    values: dict[str, object] = {}
    for field, name in _NESTED.items():
        values.update(fields.key(field, name, default=known[field]).read(given, known))
    return values


def _layer_lists(arch: Arch) -> Config:
    linear = list(arch.get("kda.layers"))
    return {"kda_layers": linear, "full_attn_layers": [layer for layer in range(arch.layers) if layer not in linear]}


def _nested_holds(config: Config, arch: Arch) -> bool:
    """SGLang goes by layer_types only if the config has no linear_attn_config."""
    given = config.get("linear_attn_config")
    return given is None or given == _nested_keys(config, arch)["linear_attn_config"]


def _nested_keys(config: Config, arch: Arch) -> Config:
    sizes = {name: arch.get(field) for field, name in _NESTED.items()}
    return {"linear_attn_config": {**(config.get("linear_attn_config") or {}), **sizes, **_layer_lists(arch)}}


def _tower(config: Config, vision: Config, width: int) -> Shapes:
    hidden, ffn, heads, out = towers.sizes(
        vision, hidden_size=1024, intermediate_size=4096, num_heads=16, out_hidden_size=1536
    )
    merge, inner = towers.sizes(vision, spatial_merge_size=2, projection_intermediate_size=10240)
    yield from towers.biased("patch_embed", "proj", *patch_shape(vision, 14))
    for block in towers.layers("blocks", vision, 24, "depth"):
        yield from towers.weight(block, "norm1 norm2", hidden)
        yield from towers.weight(block, "attn.q_norm attn.k_norm", hidden // heads)
        yield from towers.biased(block, "attn.qkv", 3 * hidden, hidden)
        yield from towers.biased(block, "attn.proj", hidden, hidden)
        yield from towers.mlp(block, hidden, ffn, "mlp.gate_proj mlp.up_proj", "mlp.down_proj")
    yield from glm_merger(hidden, out, merge, inner)


_KDA = {
    "beta": "b_proj",
    "decay_down": "f_a_proj",
    "decay_up": "f_b_proj",
    "gate_down": "g_a_proj",
    "gate_up": "g_b_proj",
    "norm": "o_norm",
    "out": "o_proj",
}
_CONVOLUTIONS = Fused("self_attn.conv1d.weight", ("q_conv", "k_conv", "v_conv"))
_TEXT = dataclasses.replace(
    DEEPSEEK_V32,
    hard_coded={},
    fields=(
        *fields.sizes(max_positions=1048576, norm_eps=1e-5),
        *fields.keys(head_dim="qk_nope_head_dim", v_dim="v_head_dim", kv_rank="kv_lora_rank", q_rank="q_lora_rank"),
        fields.key("kv_heads", "num_key_value_heads", "num_attention_heads"),
        fields.only("qk_rope_head_dim", 0),
        *INDEXER,
        *SHARED_INDEXERS,
        *fields.keys(dsa__pool=("index_kpool", 16), dsa__keeps_tail=("index_kpool_always_select_tail", True)),
        fields.fixed(dsa__model_eps=True),
        fields.marked_layers(
            "kda.layers",
            "linear_attention",
            lambda i, _: i % 4 != 3,
            "indexed_attention full_attention deepseek_sparse_attention",
        ),
        *_LINEAR,
        Field(_nested, lambda arch: {}),
        *STREAMS,
        fields.ignored("mhc", "mla_use_nope", "index_kpool_compress"),  # the tensors prove them
        *ROUTING,
        fields.sparse_layers(lambda i, _: i >= 3),
        fields.key("routed_scale", "routed_scaling_factor", default=2.5),
    ),
    names={
        **DEEPSEEK_V32.names,
        **STREAM_NAMES,
        **{f"kda.{name}": f"self_attn.{key}.weight" for name, key in _KDA.items()},
        **{f"kda.{x}": f"self_attn.{x}_proj.weight" for x in "qkv"},
        **{f"kda.{x}_conv": f"self_attn.{x}_conv1d.weight" for x in "qkv"},
        "kda.a_log": "self_attn.A_log",
        "kda.dt_bias": "self_attn.dt_bias",
        "indexer.pool_positions": "self_attn.indexer.index_kpool_compress_ape",
        "indexer.pool_gate": "self_attn.indexer.index_kpool_compress_gate",
    },
    other_names=(
        *DEEPSEEK_V32.other_names,
        {f"kda.{x}": f"self_attn.forget_gate.{_KDA[x]}.weight" for x in ("decay_down", "decay_up")},
    ),
    in_memory=InMemory(
        renames={**STREAM_RENAMES, r"\.self_attn\.(f_[ab]_proj|A_log|dt_bias)": r".self_attn.forget_gate.\1"},
        names={f"kda.{part}": _CONVOLUTIONS for part in _CONVOLUTIONS.parts},
    ),
    readings=(
        engine_keys.dense_first(absent=3, engines=[SGLANG]),
        Reading([SGLANG], _nested_holds, _nested_keys),
        *engine_keys.needed(mhc=True, mla_use_nope=True, index_kpool_compress=True),
        *engine_keys.needed(scoring_func="sigmoid", topk_method="noaux_tc"),
        engine_keys.usual(moe_router_dtype="float32"),
    ),
)

GLM5_NEXT = Multimodal(
    "glm5_next",
    "Glm5NextForConditionalGeneration",
    text_key="text_config",
    language=lambda _: _TEXT,
    tower=(
        fields.for_images(hidden_act="silu", rms_norm_eps=1e-5, swiglu_limit=10.0, rope_parameters=None),
        fields.ignored("image_size"),
    ),
    joint=(towers.whole(_tower),),
    prefixes=(Prefixes("model.language_model.", "", "model.visual."),),
    builds=(
        Build(
            BRIDGE,
            hybrid=True,
            tower="visual.",
            saved_as="GLM53FlashModelConfig",
            own_settings="hybrid_stack_spec kda_disable_fp8",
        ),
        Build(CORE, hybrid=True, tower="visual."),
    ),
)
