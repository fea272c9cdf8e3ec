"""The saved settings that no family computes, or only some."""

from collections.abc import Iterator

from reshard.blocks.megatron import kinds
from reshard.blocks.saved_args import SavedArgs
from reshard.errors import InputError

# Most of these leave every name and shape as it was, so nothing later would notice them.
_SWITCHES = {
    "rotary_interleaved": "RoPE on neighbouring pairs",
    "moe_mlp_glu_interleave_size": "gate and up rows stored in alternating blocks",
    "moe_shared_expert_glu_interleave_size": "gate and up rows stored in alternating blocks",
    "apply_residual_connection_post_layernorm": "residuals taken after the norm",
    "squared_relu": "a squared ReLU",
    "activation_func_tanh_clamp_scale": "a soft clamp in the MLP",
    "activation_func_tanh_clamp_scale_linear": "a soft clamp in the MLP",
    "attn_logit_softcapping": "capped attention logits",
    "qk_l2_norm": "L2-normalised queries and keys",
    "no_rope_freq": "layers without RoPE",
    "moe_apply_probs_on_input": "router weights applied before the experts",
    "moe_latent_size": "experts in a latent space",
    "moe_num_hash_layers": "routing by token",
    "moe_shortcut_connection": "shortcut-connected experts",
    "enable_mhc_connections": "several residual streams",
    "experimental_attention_variant": "another kind of attention",
    "heterogeneous_layers_config_path": "layers of different sizes",
}
_CHOICES = {
    "normalization": (("RMSNorm",), "a norm other than RMSNorm"),
    "softmax_type": (("vanilla", "learnable"), "a fixed attention sink"),
    "moe_router_score_function": (("softmax", "sigmoid"), "another router score"),
}
REFUSED = (*_SWITCHES, *_CHOICES)


def refuse_unsupported(saved: SavedArgs, own: SavedArgs | None = None, mrope: bool = False) -> None:
    """`own` are the arguments of the config's model, if there is one. `mrope` says that it places images' tokens."""
    for name, meaning in unsupported(saved, own, mrope):
        raise saved.unsupported(name, meaning)
    for name, meaning in _SWITCHES.items():
        if own and own.raw(name) and name in saved and not saved.raw(name) and not saved.letters:
            raise InputError(
                f"The config's model has {meaning}, but the checkpoint was saved with {name}={saved.raw(name)!r}. "
                "Give --like the model that these weights belong to."
            )


def unsupported(saved: SavedArgs, own: SavedArgs | None = None, mrope: bool = False) -> Iterator[tuple[str, str]]:
    """Each with what it means."""

    def foreign(name: str) -> bool:
        value = saved.raw(name)
        if own and name == "no_rope_freq" and own.raw(name):
            return False  # a period or a list, which is compared as a field
        spellings = [kind.VARIANTS[name] for kind in kinds() if value in kind.VARIANTS.get(name, ())]
        return not spellings and (own is None or own.raw(name) != value)

    yield from ((name, meaning) for name, meaning in _SWITCHES.items() if saved.raw(name) and foreign(name))
    for name, (known, meaning) in _CHOICES.items():
        if saved.given(name) and saved.text(name) not in known and foreign(name):
            yield name, meaning
    rotary = ["", "rope", "yarn", *["none"] * saved.flag("multi_latent_attention"), *["mrope"] * mrope]
    other = saved.text("position_embedding_type") not in rotary and foreign("position_embedding_type")
    if other and not saved.flag("use_rotary_position_embeddings"):
        yield "position_embedding_type", "positions other than RoPE"
    if saved.count("num_experts") and saved.raw("moe_router_load_balancing_type") in ("sinkhorn", ["sinkhorn"]):
        yield "moe_router_load_balancing_type", "Sinkhorn routing"
    if saved.flag("quick_geglu"):
        offset = 1 if saved.number("activation_func_clamp_value") else 0
        if saved.number("glu_linear_offset") != offset:
            yield "quick_geglu", "a GELU gate with only one of a clamp and an offset of 1"
        return
    if saved.given("swiglu") and not saved.flag("swiglu") and foreign("swiglu"):
        yield "swiglu", "an MLP without a SiLU gate"
    for name in ("glu_linear_offset", "activation_func_clamp_value"):
        if saved.number(name) and foreign(name):
            yield name, "an altered SiLU gate"
