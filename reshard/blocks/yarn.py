"""YaRN, between Hugging Face's `rope_scaling` and Megatron's arguments. Each kind of attention has its own names."""

import math
from typing import Any

from reshard.blocks.saved_args import SavedArgs
from reshard.model import Arch

DEFAULTS = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1, "truncate": True}
# Megatron corrects the temperature only above a factor of 1. In fp32 this one leaves every frequency as it is.
_ABOVE_ONE = 1 + 2**-30


def magnitude(factor: float, mscale: float) -> float:
    """YaRN's correction of the attention temperature."""
    return 1 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def args(arch: Arch, names: dict[str, str], scales_softmax: bool = False) -> dict[str, Any]:
    scaling = {"original_max_position_embeddings": arch.max_positions, **arch.rope_scaling}
    factor = factor_of(arch)
    mscale, all_dim, wanted = (scaling.get(name) for name in ("mscale", "mscale_all_dim", "attention_factor"))
    if factor == 1 and wanted not in (None, 1):
        factor = _ABOVE_ONE
    if wanted is not None or not (mscale and all_dim):
        # Megatron always multiplies cos and sin by a ratio of two magnitudes, so solve for the upper one.
        all_dim = all_dim if scales_softmax and all_dim else 0.0
        upper = (magnitude(factor, 1) if wanted is None else wanted) * magnitude(factor, all_dim)
        mscale = round((upper - 1) / (0.1 * math.log(factor)), 14) if factor > 1 else 1.0
    given = {theirs: scaling[ours] for ours, theirs in names.items() if scaling.get(ours) is not None}
    return {"rotary_scaling_factor": factor, "mscale": mscale, "mscale_all_dim": all_dim, **given}


def from_args(saved: SavedArgs, names: dict[str, str]) -> dict[str, Any]:
    factor = saved.number("rotary_scaling_factor") or 1.0
    if factor == 1:
        return {}
    scaling: dict[str, Any] = {"rope_type": "yarn", "factor": factor}
    for ours, theirs in names.items():
        if saved.given(theirs):
            scaling[ours] = saved.flag(theirs) if ours == "truncate" else as_written(saved.number(theirs))
    mscale = saved.number("mscale") if saved.given("mscale") else 1.0
    all_dim = saved.number("mscale_all_dim")
    if mscale and all_dim:
        return scaling | {"mscale": mscale, "mscale_all_dim": all_dim}
    if (mscale, all_dim) != (1, 0):  # transformers ignores either one when the other is zero
        scaling["attention_factor"] = round(magnitude(factor, mscale) / magnitude(factor, all_dim), 12)
    return scaling | ({"mscale_all_dim": all_dim} if all_dim else {})


def factor_of(arch: Arch) -> float:
    original = arch.rope_scaling.get("original_max_position_embeddings") or arch.max_positions
    return float(arch.rope_scaling.get("factor") or arch.max_positions / original)


def blended_pairs(arch: Arch, size: int, beta_fast: float, beta_slow: float) -> tuple[int, int]:
    """The first and the last pair of a head of this size in which YaRN blends scaled and plain frequencies."""
    original = arch.rope_scaling.get("original_max_position_embeddings") or arch.max_positions

    def turning(times: float) -> float:
        """The pair that turns this often over the original context."""
        return size / 2 * math.log(original / (2 * math.pi * times), arch.rope_theta)

    return max(math.floor(turning(beta_fast)), 0), min(math.ceil(turning(beta_slow)), size - 1)


def as_written(value: float) -> float:
    return value if value % 1 else int(value)
