"""Take the differences that the user has accepted out of a comparison, so that any other still fails it.

Either both sides lose the setting, or Megatron's side is given it. The weights are never touched. Needs no torch.
"""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.driver.printed import KDA
from reshard.forward.request import MEGATRON, Side

Changes = dict[str, Any]
Args = configs.Config
QUERY_RANK = "q_lora_rank"
LATENT_EPSILON = "rms_norm_eps"
SLIGHT_EPSILON = 1e-5  # up to this, a latent norm's epsilon changes less than bf16's rounding, and is no gap


class Rule(NamedTuple):
    """How one difference is left out."""

    # From the language model's config and Megatron's arguments, the keys under which transformers computes as Megatron.
    config: Callable[[configs.Config, Args], Changes] = lambda config, args: {}
    args: Changes | None = None  # and the arguments, where Megatron has to give up the setting too
    kept: tuple[str, ...] = ()  # arguments that no flag can say, and that Megatron's side is given all the same


def _config(**changes: Any) -> Callable[[configs.Config, Args], Changes]:
    return lambda config, args: changes


def _multiplier(key: str) -> Rule:
    """For a run that did not apply one of its config's multipliers."""

    def changes(config: configs.Config, args: Args) -> Changes:
        if args.get("use_mup"):
            return {}
        return {key: args["kv_channels"] ** -0.5 if key == "attention_multiplier" else 1.0}

    return Rule(changes)


def _rope(config: configs.Config, change: Callable[[Changes], Changes]) -> Changes:
    """transformers has two names for RoPE's settings."""
    return {key: change(dict(config[key])) for key in ("rope_scaling", "rope_parameters") if config.get(key)}


def _megatrons_scaling(config: configs.Config, args: Args) -> Changes:
    latent = args.get("multi_latent_attention")

    def change(rope: Changes) -> Changes:
        kind = rope.get("rope_type", rope.get("type"))
        if kind == "llama3" and not latent:
            return rope | configs.LLAMA3_IN_MEGATRON
        if kind == "linear" and not latent:
            return rope
        if kind != "yarn":
            kept = {key: rope[key] for key in rope if key in ("rope_theta", "partial_rotary_factor") or "mrope" in key}
            return kept | {"rope_type": "default"}
        if (rope.get("factor") or 2) <= 1:
            rope["attention_factor"] = 1.0
        if latent:
            rope["truncate"] = True
        return rope

    return _rope(config, change)


def _whole_heads(config: configs.Config, args: Args) -> Changes:
    whole = {"partial_rotary_factor": 1.0}
    return whole | _rope(config, lambda rope: rope | whole)


_GIVEN = ("beta_fast", "beta_slow", "rotary_base", "rotary_seq_len_interpolation_factor")
_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling", "attention_multiplier")
RULES = {
    **{name: Rule(kept=(name,)) for name in _GIVEN},
    **{name: _multiplier(name) for name in _MULTIPLIERS},
    "kda_two_stage_gates": Rule(kept=KDA),
    QUERY_RANK: Rule(),  # Megatron's layer is then built without the norm that the model lacks
    "rope_scaling": Rule(_megatrons_scaling),
    "partial_rotary_factor": Rule(_whole_heads),
    "hidden_act": Rule(_config(hidden_act="silu")),
    "is_causal": Rule(_config(is_causal=True)),
    "norm_topk_prob": Rule(lambda config, args: {"norm_topk_prob": args["moe_router_topk"] > 1}),
    "topk_group": Rule(
        _config(n_group=1, topk_group=1), {"moe_router_num_groups": None, "moe_router_group_topk": None}
    ),
    LATENT_EPSILON: Rule(),  # see _latent_norm_epsilon
    "layer_norm_epsilon": Rule(_config(layer_norm_epsilon=1e-5), {"norm_epsilon": 1e-5}),  # that of Megatron's Mamba
    "use_qk_norm": Rule(_config(use_qk_norm=False), {"qk_l2_norm": False}),
    "attention_chunk_size": Rule(lambda config, args: {"attention_chunk_size": args["max_position_embeddings"]}),
    "attn_temperature_tuning": Rule(_config(attn_temperature_tuning=False)),
    # The check never runs a checkpoint's own code, and gives Megatron a classifier's head itself.
    "auto_map": Rule(),
    "num_labels": Rule(),
}
# Without these a model has other weights, or it is not known which setting to take away.
INSEPARABLE = ("linear_biases", "mtp_layer", "scoring_func", "use_mup", "run_config")
TO_LOAD = (QUERY_RANK, "kda_two_stage_gates")  # Megatron cannot load the weights unless it is given these


def require_separable(side: Side) -> None:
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
    if a.format in MEGATRON or b.format in MEGATRON:
        known = {*RULES, *a.unmapped, *b.unmapped, *a.unknown_keys, *b.unknown_keys}
        names = known & {*a.accepted, *b.accepted}
    accepted = tuple(sorted(names))
    return dataclasses.replace(a, accepted=accepted), dataclasses.replace(b, accepted=accepted)


def kept_args(accepted: Collection[str]) -> list[str]:
    return [argument for name in accepted for argument in RULES.get(name, Rule()).kept]


def left_out(side: Side, other: Side) -> Side:
    """The side without its accepted differences. Both already have the settings that they saved."""
    megatron = side if side.format in MEGATRON else other
    config = side.config
    args = dict(side.megatron_args)
    for name in side.accepted:
        if name in (*side.unknown_keys, *other.unknown_keys):
            config = configs.without(config, name)
            continue
        rule = RULES.get(name) or Rule(args={name: None})  # a saved setting that the converter has no place for
        config = configs.with_language(config, rule.config(configs.language(config), megatron.megatron_args))
        args |= rule.args or {}
    return dataclasses.replace(
        side, config=config, megatron_args=args, latent_norm_epsilon=_latent_norm_epsilon(megatron)
    )


def _latent_norm_epsilon(megatron: Side) -> float | None:
    """Megatron's, where transformers is to take it too. No key of a config sets that."""
    args = megatron.megatron_args
    if megatron.format not in MEGATRON or not args.get("multi_latent_attention"):
        return None
    epsilon: float = args.get("attention_latent_norm_epsilon") or args["norm_epsilon"]
    return epsilon if LATENT_EPSILON in megatron.accepted or epsilon <= SLIGHT_EPSILON else None
