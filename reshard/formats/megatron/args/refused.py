"""The saved settings that no family computes, or only some."""

from collections.abc import Iterator
from typing import NamedTuple

from reshard.blocks.saved_args import NO_ARGS, SavedArgs
from reshard.errors import InputError
from reshard.formats.megatron.args import interleaved
from reshard.formats.megatron.args.table import chooses_a_block


class UsualChoices(NamedTuple):
    values: tuple[str, ...]
    otherwise: str  # what any other value means


# Most of these leave every name and shape as it was, so nothing later would notice them.
_SWITCHES = {
    "rotary_interleaved": "RoPE on neighbouring pairs",
    **dict.fromkeys(interleaved.SIZES, "gate and up rows stored in alternating blocks"),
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
    "normalization": UsualChoices(("RMSNorm",), "a norm other than RMSNorm"),
    "softmax_type": UsualChoices(("vanilla", "learnable"), "a fixed attention sink"),
    "moe_router_score_function": UsualChoices(("softmax", "sigmoid"), "another router score"),
}
REFUSED = (*_SWITCHES, *_CHOICES)


def refuse_unsupported(saved: SavedArgs, of_config: SavedArgs = NO_ARGS, mrope: bool = False) -> None:
    """Refuse a run that had a feature which the config's model lacks, or the other way round.

    `of_config` are the arguments of that model, if there is one. `mrope` says that it places images' tokens.
    """
    for name, meaning in unsupported(saved, of_config, mrope):
        raise saved.unsupported(name, meaning)
    for name, meaning in _SWITCHES.items():
        was_off = name in saved and not saved.raw(name)
        if of_config.raw(name) and was_off and not saved.letters:  # a hybrid pattern turns blocks on by itself
            raise InputError(
                f"The config's model has {meaning}, but the checkpoint was saved with {name}={saved.raw(name)!r}. "
                "Give --like the model that these weights belong to."
            )


def unsupported(saved: SavedArgs, of_config: SavedArgs = NO_ARGS, mrope: bool = False) -> Iterator[tuple[str, str]]:
    """The saved arguments that the config's model does not compute, each with what it means."""
    for name, meaning in _SWITCHES.items():
        if saved.raw(name) and _is_foreign(name, saved, of_config):
            yield name, meaning
    for name, usual in _CHOICES.items():
        if saved.given(name) and saved.text(name) not in usual.values and _is_foreign(name, saved, of_config):
            yield name, usual.otherwise
    if not _has_rope(saved, mrope) and _is_foreign("position_embedding_type", saved, of_config):
        yield "position_embedding_type", "positions other than RoPE"
    if saved.count("num_experts") and saved.raw("moe_router_load_balancing_type") in ("sinkhorn", ["sinkhorn"]):
        yield "moe_router_load_balancing_type", "Sinkhorn routing"
    yield from _unsupported_gates(saved, of_config)


def _is_foreign(name: str, saved: SavedArgs, of_config: SavedArgs) -> bool:
    """Whether the saved value is neither that of the config's model, nor one that chooses a block."""
    if name == "no_rope_freq" and of_config.raw(name):
        return False  # a period or a list, which is compared as a field
    if name in interleaved.SIZES and interleaved.saves_weights_apart(saved):
        return False  # it only suits a kernel
    return not chooses_a_block(name, saved) and of_config.raw(name) != saved.raw(name)


def _has_rope(saved: SavedArgs, mrope: bool) -> bool:
    rotary = ["", "rope", "yarn"]
    if saved.flag("multi_latent_attention"):  # which has RoPE of its own
        rotary.append("none")
    if mrope:
        rotary.append("mrope")
    return saved.text("position_embedding_type") in rotary or saved.flag("use_rotary_position_embeddings")


def _unsupported_gates(saved: SavedArgs, of_config: SavedArgs) -> Iterator[tuple[str, str]]:
    if saved.flag("quick_geglu"):
        offset = 1 if saved.number("activation_func_clamp_value") else 0
        if saved.number("glu_linear_offset") != offset:
            yield "quick_geglu", "a GELU gate with only one of a clamp and an offset of 1"
        return
    if saved.given("swiglu") and not saved.flag("swiglu") and _is_foreign("swiglu", saved, of_config):
        yield "swiglu", "an MLP without a SiLU gate"
    for name in ("glu_linear_offset", "activation_func_clamp_value"):
        if saved.number(name) and _is_foreign(name, saved, of_config):
            yield name, "an altered SiLU gate"
