"""Qwen3.5 to 3.8: Qwen3-Next under other names, dense or MoE, alone or with Qwen3-VL's tower."""

import dataclasses

from reshard.families import engine_keys, fields, hard_coded, names
from reshard.families.family import Family, Field, Prefixes
from reshard.families.multimodal import Multimodal
from reshard.families.qwen2_5_vl import mrope, tower_settings
from reshard.families.qwen3_next import DELTANET, FULL_INTERVAL, QWEN3_NEXT, linear_layers
from reshard.families.qwen3_vl import INTERLEAVED_MROPE, tower
from reshard.loaders import BRIDGE, CORE, SWIFT, Build

_MTP = {"mtp": "mtp.", "mtp_layer": "mtp.layers.{mtp}."}
_COMMON = (
    fields.rope(fraction=0.25),
    mrope([11, 11, 10]),
    *DELTANET,
    linear_layers(),
    fields.fixed(deltanet__apart=True),
    fields.key("mtp_layers", "mtp_num_hidden_layers", default=0),
    *fields.assumed(attn_output_gate=True, mtp_use_dedicated_embeddings=False, output_gate_type="swish"),
    fields.ignored("mamba_ssm_dtype", "mlp_only_layers"),
)
EXPERTS = (
    *fields.keys(experts="num_experts", top_k="num_experts_per_tok", expert_ffn="moe_intermediate_size"),
    fields.key("shared_ffn", "shared_expert_intermediate_size"),
    fields.fixed(shared_gate=True),
    fields.EVERY_LAYER_SPARSE,
)
_NAMES = {**QWEN3_NEXT.names, **{f"deltanet.{x}": f"linear_attn.in_proj_{x}.weight" for x in ("qkv", "z", "b", "a")}}


def _builds(saved_as: str) -> tuple[Build, ...]:
    # Its spec is megatron-core's, with the dense MLP's norm inside the first linear layer.
    bridge = Build(BRIDGE, hybrid=True, tower="qwen_vit", saved_as=saved_as, own_settings="hybrid_stack_spec")
    return bridge, Build(CORE, tower="qwen_vit"), Build(SWIFT)


QWEN3_5_TEXT = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    fields=(*fields.sizes(max_positions=32768), fields.heads(kv_heads=4, head_dim=256), *_COMMON),
    names=_NAMES,
    prefixes=(Prefixes(**_MTP), Prefixes("model.language_model.", **_MTP)),
    follows_headers=True,
    readings=(
        # Without this key, SGLang builds Qwen3-VL's further mergers, which nothing fills.
        engine_keys.usual(deepstack_visual_indexes=[])._replace(tower=True),
        FULL_INTERVAL,
        engine_keys.usual(attn_output_gate=True, output_gate_type="swish", mamba_ssm_dtype="float32"),
        INTERLEAVED_MROPE,
    ),
    hard_coded={BRIDGE: (hard_coded.NO_SCALING_BUT_YARN,)},
    builds=_builds("Qwen35HybridModelConfig num_experts=None"),
)
QWEN3_5_MOE_TEXT = dataclasses.replace(
    QWEN3_5_TEXT,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    fields=(
        *fields.sizes(max_positions=32768, dense=False),
        fields.heads(kv_heads=2, head_dim=256),
        *_COMMON,
        *EXPERTS,
    ),
    names={**_NAMES, **names.IN_MEMORY},
    mtp_names=names.ONE_BY_ONE,
    other_names=(names.IN_MEMORY, names.ONE_BY_ONE),
    loaded_names=(names.IN_MEMORY, names.ONE_BY_ONE),
    builds=_builds("Qwen35HybridModelConfig"),
)

QWEN3_5 = Multimodal(
    "qwen3_5",
    "Qwen3_5ForConditionalGeneration",
    text_key="text_config",
    language=lambda _: QWEN3_5_TEXT,
    tower=(
        Field(lambda config, _: {"vision": tower(config, deep=0, cut=True)}, lambda arch: {}),
        *tower_settings(hidden_act="gelu_pytorch_tanh"),
        fields.ignored("deepstack_visual_indexes"),
    ),
    prefixes=(Prefixes("model.language_model.", "", "model.visual.", **_MTP),),
    builds=_builds("Qwen35VLModelConfig num_experts=None"),
)
QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5,
    model_type="qwen3_5_moe",
    architecture="Qwen3_5MoeForConditionalGeneration",
    language=lambda _: QWEN3_5_MOE_TEXT,
    builds=_builds("Qwen35VLModelConfig"),
)
