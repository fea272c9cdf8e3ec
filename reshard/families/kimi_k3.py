"""Kimi K3: delta attention in most layers, gated latent attention in the rest, attention residuals and latent experts.

transformers has no class for it, and those of vLLM and NeMo Automodel differ in their defaults. So none is assumed.
"""

import math
from typing import Any

from reshard.errors import InputError
from reshard.families import fields, names, towers
from reshard.families.deepseek_v3 import DEEPSEEK_V3
from reshard.families.family import Config, Family, Field, Numbered, Padded, Prefixes
from reshard.families.multimodal import Multimodal
from reshard.loaders import BRIDGE, Build
from reshard.model import Arch
from reshard.vision import Shapes


def _stated(name: str, value: Any) -> Field:
    """A key that the config must have, with the one value that Megatron Bridge computes."""
    only = fields.only(name, value)

    def read(config: Config, known: Config) -> Config:
        if config.get(name) is None:
            raise InputError(f"config.json lacks {name}. Add it, or use the model's original config.")
        return only.read(config, known)

    return only._replace(read=read)


_LINEAR = (
    *fields.keys(full_kda__count="num_heads", full_kda__size="head_dim", full_kda__taps="short_conv_kernel_size"),
    fields.key("full_kda.lower_bound", "gate_lower_bound"),
    _stated("use_full_rank_gate", True),
)


def _read_linear(config: Config, known: Config) -> Config:
    """Its lists count layers from 1."""
    given = config.get("linear_attn_config") or {}
    values: dict[str, Any] = {}
    for field in _LINEAR:
        values.update(field.read(given, known))
    linear = given.get("kda_layers") or []
    if sorted([*linear, *(given.get("full_attn_layers") or [])]) != list(range(1, known["layers"] + 1)):
        raise ValueError("kda_layers and full_attn_layers must name each layer once, counting from 1")
    return values | {"full_kda.layers": tuple(layer for layer in range(known["layers"]) if layer + 1 in linear)}


def _write_linear(arch: Arch) -> Config:
    linear = [layer + 1 for layer in arch.get("full_kda.layers")]
    full = [number for number in range(1, arch.layers + 1) if number not in linear]
    written = {"kda_layers": linear, "full_attn_layers": full}
    for field in _LINEAR:
        written.update(field.write(arch))
    return {"linear_attn_config": written}


def _tower(config: Config, vision: Config, width: int) -> Shapes:
    hidden, ffn, inner = towers.sizes(vision, vt_hidden_size=1024, vt_intermediate_size=4096, qkv_hidden_size=1536)
    patch, *grid = towers.sizes(vision, patch_size=14, init_pos_emb_height=64, init_pos_emb_width=64)
    merged = hidden * math.prod(vision.get("merge_kernel_size", (2, 2)))
    yield from towers.weight("vision_tower.patch_embed", "pos_emb", *grid, hidden)
    yield from towers.weight("vision_tower.patch_embed", "proj", hidden, 3, patch, patch)
    for block in towers.layers("vision_tower.encoder.blocks", vision, 27, "vt_num_hidden_layers"):
        yield from towers.weight(block, "norm0 norm1", hidden)
        yield from towers.weight(block, "wqkv", 3 * inner, hidden)
        yield from towers.weight(block, "wo", hidden, inner)
        yield from towers.weight(block, "mlp.fc0", ffn, hidden)
        yield from towers.weight(block, "mlp.fc1", hidden, ffn)
    yield from towers.weight("vision_tower.encoder", "final_layernorm", hidden)
    yield from towers.weight("mm_projector", "proj.0", merged, merged)
    yield from towers.weight("mm_projector", "proj.2", width, merged)
    yield from towers.weight("mm_projector", "post_norm", width)


_KDA = {"beta": "b_proj", "decay_down": "f_a_proj", "decay_up": "f_b_proj", "norm": "o_norm", "gate": "g_proj"}
_RESIDUALS = {"attn_res": "self_attention_res", "mlp_res": "mlp_res", "final_res": "{body}output_attn_res"}
_TEXT = Family(
    "kimi_linear",
    "KimiLinearForCausalLM",
    fields=(
        *fields.sizes(max_positions=1048576, norm_eps=fields.REQUIRED),
        *fields.keys(head_dim="qk_nope_head_dim", rope_dim="qk_rope_head_dim", v_dim="v_head_dim"),
        *fields.keys(kv_rank="kv_lora_rank", q_rank="q_lora_rank", attn_res__span="attn_res_block_size"),
        fields.key("kv_heads", "num_key_value_heads", "num_attention_heads"),
        Field(_read_linear, _write_linear),
        *fields.keys(experts="num_experts", top_k="num_experts_per_token", expert_ffn="moe_intermediate_size"),
        *fields.keys(moe__latent="routed_expert_hidden_size", routed_scale=("routed_scaling_factor", 1.0)),
        fields.dense_first(fields.REQUIRED),
        fields.shared_experts(fields.REQUIRED, "num_shared_experts"),
        fields.fixed(scoring="sigmoid", score_bias=True, moe__sum_norm=True, gated_mla__used=True),
        *(_stated(name, True) for name in ("mla_use_nope", "mla_use_output_gate", "latent_moe_use_norm")),
        _stated("hidden_act", "situ"),
        _stated("activation_situ_beta", 4.0),
        _stated("activation_situ_linear_beta", 25.0),
        *fields.assumed(moe_renormalize=True, moe_router_activation_func="sigmoid", topk_method="noaux_tc"),
        *fields.assumed(moe_layer_freq=1, num_expert_group=1, topk_group=1),
        *fields.assumed(tie_word_embeddings=False, is_causal=True, dsa_config=None),
        fields.ignored("use_grouped_topk"),  # there is one group
        fields.ignored("rope_theta", "rope_scaling", "rope_parameters"),  # no layer has positions
        # NeMo Automodel saves its choices of kernel.
        fields.ignored("kda_mode", "kda_unpad_inputs", "kda_use_fused_gate", "kda_chunk_impl", "kda_conv_backend"),
        fields.ignored("kda_use_qk_l2norm_in_kernel", "kda_disable_recompute", "kda_transpose_state_layout"),
        fields.ignored("situ_backend", "attn_res_triton"),
    ),
    names={
        **{name: key for name, key in DEEPSEEK_V3.names.items() if name.startswith(("attn", "mlp"))},
        "attn.gate": "self_attn.g_proj.weight",
        **{f"kda.{name}": f"self_attn.{key}.weight" for name, key in _KDA.items()},
        **{f"kda.{x}": f"self_attn.{x}_proj.weight" for x in "qkv"},
        **{f"kda.{x}_conv": f"self_attn.{x}_conv1d.weight" for x in "qkv"},
        "kda.out": "self_attn.o_proj.weight",
        "kda.a_log": Padded("self_attn.A_log"),
        "kda.dt_bias": "self_attn.dt_bias",
        **{f"{name}.norm": f"{key}_norm.weight" for name, key in _RESIDUALS.items()},
        **{f"{name}.score": f"{key}_proj.weight" for name, key in _RESIDUALS.items()},
        "router": "block_sparse_moe.gate.weight",
        "router.score_bias": "block_sparse_moe.gate.e_score_correction_bias",
        "latent.down": "block_sparse_moe.routed_expert_down_proj.weight",
        "latent.sum_norm": "block_sparse_moe.routed_expert_norm.weight",
        "latent.up": "block_sparse_moe.routed_expert_up_proj.weight",
        **names.mlp("shared", "block_sparse_moe.shared_experts"),
        **names.mlp("experts", "block_sparse_moe.experts.{}", gate="w1", up="w3", down="w2"),
    },
    numbered=Numbered(lambda arch: arch.layers, "a layer's number decides which earlier sums it can read"),
)

KIMI_K3 = Multimodal(
    "kimi_k3",
    "KimiK3ForConditionalGeneration",
    text_key="text_config",
    language=lambda _: _TEXT,
    tower=(
        fields.for_images(vt_num_attention_heads=12, activation_func="gelu_pytorch_tanh", init_pos_emb_time=4),
        fields.for_images(pos_emb_type="divided_fixed", pos_emb_interpolation_mode="bilinear", merge_type="sd2_tpool"),
        fields.for_images(projector_hidden_act="gelu", projector_ln_eps=1e-5),
        *fields.assumed(mm_projector_type="patchmergerv2", norm_type="rmsnorm", mlp_type="mlp2"),
        *fields.assumed(attn_bias=False, linear_bias=False, patch_embed_proj_bias=False),
        *fields.assumed(video_attn_type="spatial_temporal"),
        fields.ignored("mm_hidden_size", "text_hidden_size", "ignore_index"),
    ),
    joint=(towers.whole(_tower), fields.ignored("ignore_index", "image_placeholder")),
    prefixes=(Prefixes("language_model.model.", "language_model."),),
    builds=(
        # Megatron Bridge builds no tower. It passes over ours, which is kept so that an export is whole.
        Build(
            BRIDGE,
            hybrid=True,
            tower="visual.",
            language="",
            own_settings="hybrid_stack_spec pipeline_block_counts rotary_base",
        ),
    ),
)
