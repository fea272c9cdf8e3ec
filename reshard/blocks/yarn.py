"""YaRN, between Hugging Face's `rope_scaling` and Megatron's arguments.

Each kind of attention has its own names for some settings, and gives them as `arguments`, by their keys in a config.
"""

import math
from collections.abc import Mapping
from typing import Any

from reshard.blocks.saved_args import SavedArgs
from reshard.model import Arch

ORIGINAL = "original_max_position_embeddings"
DEFAULTS = {ORIGINAL: 4096, "beta_fast": 32, "beta_slow": 1, "truncate": True}
# Megatron corrects the temperature only above a factor of 1. In fp32 this one leaves every frequency as it is.
_ABOVE_ONE = 1 + 2**-30


def magnitude(factor: float, mscale: float) -> float:
    """YaRN's correction of the attention temperature."""
    if factor <= 1:
        return 1.0
    return 1 + 0.1 * mscale * math.log(factor)


def args(arch: Arch, arguments: Mapping[str, str], scales_softmax: bool = False) -> dict[str, Any]:
    """Megatron's arguments for the architecture's scaling."""
    scaling = {ORIGINAL: arch.max_positions, **arch.rope_scaling}
    factor = factor_of(arch)
    mscale = scaling.get("mscale")
    all_dim = scaling.get("mscale_all_dim")
    attention_factor = scaling.get("attention_factor")
    if factor == 1 and attention_factor not in (None, 1):
        factor = _ABOVE_ONE
    if attention_factor is not None or not (mscale and all_dim):
        if not (scales_softmax and all_dim):
            all_dim = 0.0
        mscale = _solved_mscale(factor, attention_factor, all_dim)
    values = {"rotary_scaling_factor": factor, "mscale": mscale, "mscale_all_dim": all_dim}
    for key, argument in arguments.items():
        if scaling.get(key) is not None:
            values[argument] = scaling[key]
    return values


def _solved_mscale(factor: float, attention_factor: float | None, all_dim: float) -> float:
    """Megatron always multiplies cos and sin by a ratio of two magnitudes, so solve for the upper one."""
    if factor <= 1:
        return 1.0
    if attention_factor is None:
        attention_factor = magnitude(factor, 1)
    upper = attention_factor * magnitude(factor, all_dim)
    return round((upper - 1) / (0.1 * math.log(factor)), 14)


def from_args(saved: SavedArgs, arguments: Mapping[str, str]) -> dict[str, Any]:
    """The `rope_scaling` that the saved arguments give."""
    factor = saved.number("rotary_scaling_factor") or 1.0
    if factor == 1:
        return {}
    scaling: dict[str, Any] = {"rope_type": "yarn", "factor": factor}
    for key, argument in arguments.items():
        if saved.given(argument):
            scaling[key] = saved.flag(argument) if key == "truncate" else as_written(saved.number(argument))
    mscale = saved.number("mscale") if saved.given("mscale") else 1.0
    all_dim = saved.number("mscale_all_dim")
    if mscale and all_dim:
        return scaling | {"mscale": mscale, "mscale_all_dim": all_dim}
    if (mscale, all_dim) != (1, 0):  # transformers ignores either one when the other is zero
        scaling["attention_factor"] = round(magnitude(factor, mscale) / magnitude(factor, all_dim), 12)
    if all_dim:
        scaling["mscale_all_dim"] = all_dim
    return scaling


def factor_of(arch: Arch) -> float:
    return float(arch.rope_scaling.get("factor") or arch.max_positions / _original_context(arch))


def blended_pairs(arch: Arch, size: int, beta_fast: float, beta_slow: float) -> tuple[int, int]:
    """The first and the last pair of a head of this size in which YaRN blends scaled and plain frequencies."""

    def turning(times: float) -> float:
        """The pair that turns this often over the original context."""
        return size / 2 * math.log(_original_context(arch) / (2 * math.pi * times), arch.rope_theta)

    first = max(math.floor(turning(beta_fast)), 0)
    last = min(math.ceil(turning(beta_slow)), size - 1)
    return first, last


def as_written(value: float) -> float:
    """A whole number as an int, which is how people write it."""
    return value if value % 1 else int(value)


def _original_context(arch: Arch) -> float:
    return arch.rope_scaling.get(ORIGINAL) or arch.max_positions
