"""YaRN, between Hugging Face's `rope_scaling` and Megatron's arguments. Each kind of attention has its own names."""

import math
from typing import Any

from reshard.blocks.saved_args import SavedArgs
from reshard.model import Arch

DEFAULTS = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def magnitude(factor: float, mscale: float) -> float:
    """YaRN's correction of the attention temperature."""
    return 1 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def args(arch: Arch, names: dict[str, str], scales_softmax: bool = False) -> dict[str, Any]:
    scaling, factor = {"original_max_position_embeddings": arch.max_positions, **arch.rope_scaling}, factor_of(arch)
    mscale, all_dim, wanted = (scaling.get(name) for name in ("mscale", "mscale_all_dim", "attention_factor"))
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


def as_written(value: float) -> float:
    return value if value % 1 else int(value)
