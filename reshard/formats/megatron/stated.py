"""The fields of an architecture that a checkpoint's saved arguments really state."""

from collections.abc import Iterator
from typing import Any

from reshard.formats.megatron.args.rope import given_as_config, magnitude, read_scaling
from reshard.formats.megatron.args.write import MULTIPLIERS
from reshard.formats.megatron.settings import MAX_LAYERS, Settings

Fields = Iterator[tuple[str, Any]]

# Most of these leave every name and shape as it was, so nothing later would notice them.
_SWITCHES = {
    "rotary_interleaved": "RoPE on neighbouring pairs",
    "apply_layernorm_1p": "norm weights stored minus one",
    "layernorm_zero_centered_gamma": "norm weights stored minus one",
    "moe_mlp_glu_interleave_size": "gate and up rows stored in alternating blocks",
    "moe_shared_expert_glu_interleave_size": "gate and up rows stored in alternating blocks",
    "apply_residual_connection_post_layernorm": "residuals taken after the norm",
    "squared_relu": "a squared ReLU",
    "activation_func_tanh_clamp_scale": "a soft clamp in the MLP",
    "activation_func_tanh_clamp_scale_linear": "a soft clamp in the MLP",
    "attn_logit_softcapping": "capped attention logits",
    "attention_output_gate": "gated attention",
    "qk_l2_norm": "L2-normalised queries and keys",
    "no_rope_freq": "layers without RoPE",
    "use_mup": "muP multipliers",
    "moe_apply_probs_on_input": "router weights applied before the experts",
    "moe_latent_size": "experts in a latent space",
    "moe_num_hash_layers": "routing by token",
    "moe_shortcut_connection": "shortcut-connected experts",
    "enable_mhc_connections": "several residual streams",
    "experimental_attention_variant": "another kind of attention",
    "hybrid_layer_pattern": "a hybrid model",
    "hybrid_override_pattern": "a hybrid model",
    "heterogeneous_layers_config_path": "layers of different sizes",
}
_CHOICES = {
    "normalization": (("RMSNorm",), "a norm other than RMSNorm"),
    "softmax_type": (("vanilla", "learnable"), "a fixed attention sink"),
    "moe_router_score_function": (("softmax", "sigmoid"), "another router score"),
}
REFUSED = (*_SWITCHES, *_CHOICES)


def refuse_unsupported(saved: Settings, mrope: bool = False) -> None:
    """`mrope` says that the model places an image's tokens on several axes."""
    for name, meaning in _SWITCHES.items():
        if saved.raw(name):
            raise saved.unsupported(name, meaning)
    for name, (known, meaning) in _CHOICES.items():
        if saved.given(name) and saved.text(name) not in known:
            raise saved.unsupported(name, meaning)
    rotary = ["", "rope", "yarn", *["none"] * saved.flag("multi_latent_attention"), *["mrope"] * mrope]
    if saved.text("position_embedding_type") not in rotary and not saved.flag("use_rotary_position_embeddings"):
        raise saved.unsupported("position_embedding_type", "positions other than RoPE")
    if saved.count("num_experts") and saved.raw("moe_router_load_balancing_type") in ("sinkhorn", ["sinkhorn"]):
        raise saved.unsupported("moe_router_load_balancing_type", "Sinkhorn routing")
    if saved.flag("quick_geglu"):
        if saved.number("glu_linear_offset") != 1 or not saved.number("activation_func_clamp_value"):
            raise saved.unsupported("quick_geglu", "a GELU gate without a clamp and an offset of 1")
        return
    if saved.given("swiglu") and not saved.flag("swiglu"):
        raise saved.unsupported("swiglu", "an MLP without a SiLU gate")
    for name in ("glu_linear_offset", "activation_func_clamp_value"):
        if saved.number(name):
            raise saved.unsupported(name, "an altered SiLU gate")


def stated_fields(saved: Settings) -> dict[str, Any]:
    """Arch's fields by name. One whose argument the saving job did not know is left out."""
    return dict([*_trunk(saved), *_attention(saved), *_window(saved), *_experts(saved)])


def _counts(saved: Settings, **names: str) -> Fields:
    return ((field, saved.count(name)) for field, name in names.items() if saved.count(name))


def _numbers(saved: Settings, **names: str) -> Fields:
    return ((field, saved.number(name)) for field, name in names.items() if saved.given(name))


def _flags(saved: Settings, **names: str) -> Fields:
    return ((field, saved.flag(name)) for field, name in names.items() if saved.given(name))


def _trunk(saved: Settings) -> Fields:
    yield from _counts(saved, layers="num_layers", hidden="hidden_size", ffn="ffn_hidden_size")
    yield from _numbers(saved, norm_eps="norm_epsilon", **MULTIPLIERS)
    if saved.given("untie_embeddings_and_output_weights"):
        yield "tied", not saved.flag("untie_embeddings_and_output_weights")
    if saved.flag("quick_geglu"):
        yield from (("activation", "clamped_glu"), ("glu_limit", saved.number("activation_func_clamp_value")))
    elif saved.flag("swiglu"):
        yield "activation", "silu"
    yield from _flags(saved, out_bias="add_bias_linear", mlp_bias="add_bias_linear")
    if saved.flag("add_bias_linear") or saved.given("add_qkv_bias"):
        yield "qkv_bias", saved.flag("add_bias_linear") or saved.flag("add_qkv_bias")


def _attention(saved: Settings) -> Fields:
    heads, latent = saved.count("num_attention_heads"), saved.flag("multi_latent_attention")
    if heads:
        # num_query_groups defaults to 1, and means nothing while group_query_attention is off.
        grouped = not latent and (saved.flag("group_query_attention") or not saved.given("group_query_attention"))
        yield from (("heads", heads), ("kv_heads", (grouped and saved.count("num_query_groups")) or heads))
    yield from _numbers(saved, rope_theta="rotary_base", rope_fraction="rotary_percent")
    rotary = saved.given("position_embedding_type") or saved.flag("use_rotary_position_embeddings")
    if rotary or latent or given_as_config(saved) is not None:
        yield "rope_scaling", read_scaling(saved)
    if saved.given("softmax_type"):
        yield "sinks", saved.text("softmax_type") == "learnable"
    if "softmax_scale" in saved:
        yield "attention_scale", saved.number("softmax_scale") or None
    if latent:
        yield "q_rank", saved.count("q_lora_rank")
        sizes = {"head_dim": "qk_head_dim", "rope_dim": "qk_pos_emb_head_dim", "v_dim": "v_head_dim"}
        yield from _counts(saved, kv_rank="kv_lora_rank", **sizes)
        heated = magnitude(saved.number("rotary_scaling_factor"), saved.number("mscale_all_dim")) != 1
        if saved.text("rope_type") == "rope" and heated:
            raise saved.unsupported("mscale_all_dim", "YaRN's attention scale without its positions")
        return
    if saved.given("multi_latent_attention"):
        yield "kv_rank", 0
    yield from _flags(saved, qk_norm="qk_layernorm")
    if head_dim := saved.count("kv_channels") or (heads and saved.count("hidden_size") // heads):
        yield "head_dim", head_dim


def _window(saved: Settings) -> Fields:
    layers, size = saved.count("num_layers", MAX_LAYERS), saved.raw("window_size")
    if "window_size" not in saved or not layers:
        return
    if size and not (isinstance(size, list | tuple) and [type(side) for side in size] == [int, int]):
        raise saved.damaged("window_size", "a pair of whole numbers")
    if size and size[1] > 0:
        raise saved.unsupported("window_size", "attention to later tokens")
    skip = saved.pattern("window_attn_skip_freq", layers) or [1] * layers
    marks = [(layer + 1) % skip for layer in range(layers)] if isinstance(skip, int) else skip
    windowed = tuple(layer for layer, mark in enumerate(marks) if mark and size and size[0] >= 0)
    yield from (("window", size[0] + 1 if windowed else 0), ("window_layers", windowed))


def _experts(saved: Settings) -> Fields:
    layers, experts = saved.count("num_layers", MAX_LAYERS), saved.count("num_experts")
    if "num_experts" not in saved or not layers:
        return
    period = (experts and saved.pattern("moe_layer_freq", layers)) or 1
    marks = [layer % period == 0 for layer in range(layers)] if isinstance(period, int) else period
    routed = tuple(layer for layer, mark in enumerate(marks) if mark and experts)
    yield "experts", experts if routed else 0
    if not routed:
        return
    yield "moe_layers", routed
    yield from _counts(saved, top_k="moe_router_topk", expert_ffn="ffn_hidden_size")
    yield from _counts(saved, expert_ffn="moe_ffn_hidden_size")
    yield from _flags(
        saved,
        router_bias="add_bias_linear",
        shared_gate="moe_shared_expert_gate",
        score_bias="moe_router_enable_expert_bias",
    )
    if "moe_shared_expert_intermediate_size" in saved:
        yield "shared_ffn", saved.count("moe_shared_expert_intermediate_size")
    if "moe_router_topk_scaling_factor" in saved:
        yield "routed_scale", saved.number("moe_router_topk_scaling_factor") or 1.0
    if saved.given("moe_router_score_function"):
        yield "scoring", saved.text("moe_router_score_function")
    if saved.text("moe_router_score_function") == "sigmoid":
        yield "normalise_top_k", saved.count("moe_router_topk") != 1
    elif saved.given("moe_router_pre_softmax"):
        yield "normalise_top_k", not saved.flag("moe_router_pre_softmax")
    yield from _groups(saved)


def _groups(saved: Settings) -> Fields:
    if devices := saved.count("moe_router_topk_limited_devices"):  # the older form: a group is an EP rank
        yield from (("groups", saved.count("expert_model_parallel_size") or 1), ("top_groups", devices))
    elif "moe_router_group_topk" in saved:
        top = saved.count("moe_router_group_topk")
        yield from (("groups", (top and saved.count("moe_router_num_groups")) or 1), ("top_groups", top or 1))
