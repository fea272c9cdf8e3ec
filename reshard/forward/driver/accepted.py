"""Take the differences that the user has accepted out of a comparison, so that any other still fails it.

Either both sides lose the setting, or Megatron's side is given it. The weights are never touched.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.arguments import KDA_GATES, LLAMA3_CONSTANTS, Args
from reshard.forward.request import Side

Changes = dict[str, Any]
QUERY_RANK = "q_lora_rank"
LATENT_EPSILON = "rms_norm_eps"
SLIGHT_EPSILON = 1e-5  # up to this, a latent norm's epsilon changes less than bf16's rounding, and is no gap


class Omission(NamedTuple):
    """How one difference is left out."""

    # From the language model's config and Megatron's arguments, the keys under which transformers computes as Megatron.
    config: Callable[[configs.Config, Args], Changes] = lambda config, args: {}
    args: Changes | None = None  # and the arguments, where Megatron has to give up the setting too
    kept: tuple[str, ...] = ()  # arguments that no flag can say, and that Megatron's side is given all the same


def _setting(**changes: Any) -> Callable[[configs.Config, Args], Changes]:
    return lambda config, args: changes


def _multiplier(key: str) -> Omission:
    """Leave out one of the config's multipliers, which a run did not apply."""

    def changes(config: configs.Config, args: Args) -> Changes:
        if args.get("use_mup"):
            return {}
        if key == "attention_multiplier":
            return {key: args["kv_channels"] ** -0.5}
        return {key: 1.0}

    return Omission(changes)


def _rope(config: configs.Config, change: Callable[[Changes], Changes]) -> Changes:
    """Change RoPE's settings, under either of transformers' two names for them."""
    return {key: change(dict(config[key])) for key in ("rope_scaling", "rope_parameters") if config.get(key)}


def _megatrons_scaling(config: configs.Config, args: Args) -> Changes:
    latent = bool(args.get("multi_latent_attention"))
    return _rope(config, lambda rope: _nearest_in_megatron(rope, latent))


def _nearest_in_megatron(rope: Changes, latent: bool) -> Changes:
    """RoPE's settings, with the scaling that Megatron computes in the place of the config's."""
    kind = rope.get("rope_type", rope.get("type"))
    if kind == "llama3" and not latent:
        return rope | LLAMA3_CONSTANTS
    if kind == "linear" and not latent:
        return rope
    if kind != "yarn":
        unscaled = {key: rope[key] for key in rope if key in ("rope_theta", "partial_rotary_factor") or "mrope" in key}
        return unscaled | {"rope_type": "default"}
    if rope.get("factor") and rope["factor"] <= 1:
        rope["attention_factor"] = 1.0
    if latent:
        rope["truncate"] = True
    return rope


def _whole_heads(config: configs.Config, args: Args) -> Changes:
    whole = {"partial_rotary_factor": 1.0}
    return whole | _rope(config, lambda rope: rope | whole)


_WITHOUT_A_FLAG = ("beta_fast", "beta_slow", "rotary_base", "rotary_seq_len_interpolation_factor")
_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling", "attention_multiplier")
OMISSIONS = {
    **{name: Omission(kept=(name,)) for name in _WITHOUT_A_FLAG},
    **{name: _multiplier(name) for name in _MULTIPLIERS},
    "kda_two_stage_gates": Omission(kept=KDA_GATES),
    QUERY_RANK: Omission(),  # Megatron's layer is then built without the norm that the model lacks
    "rope_scaling": Omission(_megatrons_scaling),
    "partial_rotary_factor": Omission(_whole_heads),
    "hidden_act": Omission(_setting(hidden_act="silu")),
    "is_causal": Omission(_setting(is_causal=True)),
    "norm_topk_prob": Omission(lambda config, args: {"norm_topk_prob": args["moe_router_topk"] > 1}),
    "topk_group": Omission(
        _setting(n_group=1, topk_group=1), {"moe_router_num_groups": None, "moe_router_group_topk": None}
    ),
    LATENT_EPSILON: Omission(),  # see _latent_norm_epsilon
    "layer_norm_epsilon": Omission(
        _setting(layer_norm_epsilon=1e-5), {"norm_epsilon": 1e-5}
    ),  # that of Megatron's Mamba
    "use_qk_norm": Omission(_setting(use_qk_norm=False), {"qk_l2_norm": False}),
    "attention_chunk_size": Omission(lambda config, args: {"attention_chunk_size": args["max_position_embeddings"]}),
    "attn_temperature_tuning": Omission(_setting(attn_temperature_tuning=False)),
    # The check never runs a checkpoint's own code, and gives Megatron a classifier's head itself.
    "auto_map": Omission(),
    "num_labels": Omission(),
}
# Without these a model has other weights, or it is not known which setting to take away.
INSEPARABLE = ("linear_biases", "mtp_layer", "scoring_func", "use_mup", "run_config")
TO_LOAD = (QUERY_RANK, "kda_two_stage_gates")  # Megatron cannot load the weights unless it is given these


def require_separable(side: Side) -> None:
    """Refuse a side with an accepted difference that cannot be left out."""
    for name in side.accepted:
        fixed_in_code = name == "norm_topk_prob" and name not in configs.language(side.config)
        if name in INSEPARABLE or fixed_in_code:
            raise InputError(
                f"The forward check cannot leave out the accepted difference {name}, so it would fail whether or not "
                "the weights are right. Check the bytes alone."
            )


def shared(a: Side, b: Side) -> tuple[Side, Side]:
    """Both sides, each with all the accepted names that bear on their comparison."""
    names: set[str] = set()
    if a.is_megatron or b.is_megatron:
        known = {*OMISSIONS, *a.unmapped, *b.unmapped, *a.unknown_keys, *b.unknown_keys}
        names = known & {*a.accepted, *b.accepted}
    accepted = tuple(sorted(names))
    return dataclasses.replace(a, accepted=accepted), dataclasses.replace(b, accepted=accepted)


def kept_args(side: Side) -> list[str]:
    """The arguments that no flag can say, and that this side is given because their difference was accepted."""
    arguments: list[str] = []
    for name in side.accepted:
        if name in OMISSIONS:
            arguments += OMISSIONS[name].kept
    return arguments


def left_out(side: Side, other: Side) -> Side:
    """The side without its accepted differences. Both already have the settings that they saved."""
    megatron = side if side.is_megatron else other
    config = side.config
    args = dict(side.megatron_args)
    for name in side.accepted:
        if name in (*side.unknown_keys, *other.unknown_keys):
            config = configs.without(config, name)
            continue
        # A name with no row is that of a saved setting which the converter has no place for.
        omission = OMISSIONS.get(name, Omission(args={name: None}))
        config = configs.with_language(config, omission.config(configs.language(config), megatron.megatron_args))
        if side.is_megatron and omission.args:
            args |= omission.args
    epsilon = _latent_norm_epsilon(megatron)
    return dataclasses.replace(side, config=config, megatron_args=args, latent_norm_epsilon=epsilon)


def _latent_norm_epsilon(megatron: Side) -> float | None:
    """Megatron's epsilon for latent norms, where transformers is to take it too. No key of a config sets that."""
    args = megatron.megatron_args
    if not args.get("multi_latent_attention"):
        return None
    epsilon: float = args.get("attention_latent_norm_epsilon") or args["norm_epsilon"]
    return epsilon if LATENT_EPSILON in megatron.accepted or epsilon <= SLIGHT_EPSILON else None
