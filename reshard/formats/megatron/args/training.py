"""The arguments that decide how a router trains. A run's own stand, and otherwise the config's."""

from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Description
from reshard.config import ModelConfig

KIND = "moe_router_load_balancing_type"
COEFFICIENT = "moe_aux_loss_coeff"
BIAS_RATE = "moe_router_bias_update_rate"
LOSSES = ("none", "aux_loss", "seq_aux_loss", "global_aux_loss")
_NUMBERS = (BIAS_RATE, "moe_z_loss_coeff", "moe_input_jitter_eps", "moe_expert_capacity_factor")
_CONFIG_KEYS = ("aux_loss_alpha", "router_aux_loss_coef")


def router_args(model: Description, run: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments under which training goes on as it did in the run, or as the config says."""
    if not model.arch.moe_layers:
        return {}
    return _of_config(model) | _of_run(run)


def _of_config(model: Description) -> dict[str, Any]:
    config = {**model.config, **ModelConfig(model.config).language}
    args: dict[str, Any] = {}
    coefficient = next((config[key] for key in _CONFIG_KEYS if _is_number(config.get(key))), 0)
    if coefficient:
        args[KIND] = "seq_aux_loss" if config.get("seq_aux") else "aux_loss"
        args[COEFFICIENT] = coefficient
    if model.arch.score_bias:
        args[BIAS_RATE] = 0.0  # a config's model keeps its bias, and Megatron would move it at every step
    return args


def _of_run(run: Mapping[str, Any]) -> dict[str, Any]:
    args = {name: run[name] for name in _NUMBERS if _is_number(run.get(name))}
    if "moe_expert_capacity_factor" in args:
        args["moe_pad_expert_input_to_capacity"] = run.get("moe_pad_expert_input_to_capacity") is True
        args["moe_token_drop_policy"] = "position" if run.get("moe_token_drop_policy") == "position" else "probs"
    kinds = listed(run.get(KIND))
    coefficients = listed(run.get(COEFFICIENT))
    if all(kind in LOSSES for kind in kinds) and all(map(_is_number, coefficients)):
        args[KIND] = kinds
        args[COEFFICIENT] = coefficients
    return args


def listed(value: Any) -> list[Any]:
    """A value as a list, since Megatron takes one loss or several at once."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e30
