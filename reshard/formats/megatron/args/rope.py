"""Rotary position settings, between Hugging Face's `rope_scaling` and Megatron's arguments."""

import math
from collections.abc import Iterator
from typing import Any

from reshard.families import rope as spelling
from reshard.formats.megatron.settings import Settings
from reshard.model import Arch

LLAMA3_CONSTANTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_EARLY_BRIDGE = dict(zip(LLAMA3_CONSTANTS, ("low_freq_factor", "high_freq_factor", "old_context_len"), strict=True))
YARN_DEFAULTS = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1, "truncate": True}
# Latent attention has a YaRN of its own, with other names and no choice of rounding.
_LATENT_YARN = {name: name for name in YARN_DEFAULTS if name != "truncate"}
_YARN = {name: f"yarn_{name}" for name in _LATENT_YARN} | {"truncate": "yarn_correction_range_round_to_int"}


def rope_args(arch: Arch) -> dict[str, Any]:
    kind = arch.rope_scaling.get("rope_type")
    args: dict[str, Any] = {
        "position_embedding_type": "rope",
        "rotary_base": _whole(arch.rope_theta),
        "rotary_percent": arch.rope_fraction,
        "rotary_interleaved": False,
        "use_rope_scaling": False,
    }
    if arch.kv_rank:
        args["rope_type"] = "yarn" if kind == "yarn" else "rope"
        # Megatron derives the softmax scale from these with YaRN off too, and fuses only YaRN.
        plain = {"rotary_scaling_factor": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0, "apply_rope_fusion": False}
        args |= _yarn_args(arch, _LATENT_YARN) if kind == "yarn" else plain
    elif kind == "yarn":
        args |= {"position_embedding_type": "yarn", **_yarn_args(arch, _YARN)}
    elif kind == "llama3":
        args |= {"use_rope_scaling": True, "rope_scaling_factor": _factor(arch)}
    elif kind == "linear":
        args["rotary_seq_len_interpolation_factor"] = _whole(_factor(arch))
    return args


def rope_gaps(arch: Arch) -> Iterator[str]:
    """What Megatron would compute differently."""
    scaling = arch.rope_scaling
    kind = scaling.get("rope_type")
    if kind not in ((None, "yarn") if arch.kv_rank else (None, "yarn", "llama3", "linear")):
        yield f"rope_scaling is of type {kind!r}, which Megatron lacks for this model: it will use unscaled positions."
    elif kind == "llama3":
        for name, fixed in LLAMA3_CONSTANTS.items():
            if scaling.get(name, fixed) != fixed:
                yield f"rope_scaling's {name} is {scaling[name]}, but Megatron always uses {fixed}."
    elif kind == "yarn":
        if arch.rope_fraction != 1:
            yield f"partial_rotary_factor is {arch.rope_fraction}, but Megatron's YaRN always rotates the whole head."
        if arch.kv_rank and not scaling.get("truncate", True):
            yield "rope_scaling's truncate is false, but Megatron's latent attention always rounds YaRN's range."
        if _factor(arch) <= 1 and scaling.get("attention_factor", 1) != 1:
            yield (
                f"rope_scaling's attention_factor is {scaling['attention_factor']}, but Megatron applies none "
                "unless YaRN's factor is above 1."
            )


def rope_without_flags(arch: Arch) -> Iterator[tuple[str, str]]:
    scaling = arch.rope_scaling
    if arch.rope_theta % 1:
        yield (
            "rotary_base",
            f"rope_theta is {arch.rope_theta}, but Megatron-LM's --rotary-base takes whole numbers only.",
        )
    if scaling.get("rope_type") == "linear" and not arch.kv_rank and _factor(arch) % 1:
        yield (
            "rotary_seq_len_interpolation_factor",
            f"rope_scaling's factor is {_factor(arch)}, but Megatron-LM's flag for it takes whole numbers only.",
        )
    for name in ("beta_fast", "beta_slow") if scaling.get("rope_type") == "yarn" and arch.kv_rank else ():
        if (scaling.get(name) or YARN_DEFAULTS[name]) != YARN_DEFAULTS[name]:
            yield (
                name,
                f"rope_scaling's {name} is {scaling[name]}, but Megatron-LM has no flag for it with latent "
                f"attention and uses {YARN_DEFAULTS[name]}: set MLATransformerConfig.{name} in code.",
            )


def given_as_config(saved: Settings) -> dict[str, Any] | None:
    """ms-swift saves a config's own rope_scaling, and has transformers compute it."""
    given = saved.raw("rope_scaling")
    if not isinstance(given, dict) or not given:
        return None
    try:
        positions = saved.count("max_position_embeddings")
        return spelling.read_scaling(given, positions)
    except (ValueError, ArithmeticError) as error:
        raise saved.damaged("rope_scaling", "a config's RoPE scaling") from error


def is_as_transformers(saved: Settings) -> bool:
    """Whether the run could use scalings that Megatron's own arguments cannot say."""
    return given_as_config(saved) is not None or saved.given("old_context_len")


def read_scaling(saved: Settings) -> dict[str, Any]:
    """Hugging Face's `rope_scaling`, with only the keys that the saved arguments give."""
    if (given := given_as_config(saved)) is not None:
        return given
    if saved.flag("multi_latent_attention"):
        return _read_yarn(saved, _LATENT_YARN) if (saved.text("rope_type") or "yarn") == "yarn" else {}
    if saved.text("position_embedding_type") == "yarn":
        return _read_yarn(saved, _YARN)
    linear = saved.number("rotary_seq_len_interpolation_factor") or 1
    if saved.flag("use_rope_scaling"):
        if linear != 1:
            raise saved.unsupported("rotary_seq_len_interpolation_factor", "two RoPE scalings at once")
        own = {ours: _whole(saved.number(theirs)) for ours, theirs in _EARLY_BRIDGE.items() if saved.given(theirs)}
        return {"rope_type": "llama3", "factor": saved.number("rope_scaling_factor") or 8.0, **LLAMA3_CONSTANTS, **own}
    return {"rope_type": "linear", "factor": linear} if linear != 1 else {}


def magnitude(factor: float, mscale: float) -> float:
    """YaRN's correction of the attention temperature."""
    return 1 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def _yarn_args(arch: Arch, names: dict[str, str]) -> dict[str, Any]:
    scaling, factor = {"original_max_position_embeddings": arch.max_positions, **arch.rope_scaling}, _factor(arch)
    mscale, all_dim, wanted = (scaling.get(name) for name in ("mscale", "mscale_all_dim", "attention_factor"))
    if wanted is not None or not (mscale and all_dim):
        # Megatron always multiplies cos and sin by a ratio of two magnitudes, so solve for the upper one.
        all_dim = all_dim if arch.kv_rank and all_dim else 0.0
        upper = (magnitude(factor, 1) if wanted is None else wanted) * magnitude(factor, all_dim)
        mscale = round((upper - 1) / (0.1 * math.log(factor)), 14) if factor > 1 else 1.0
    given = {theirs: scaling[ours] for ours, theirs in names.items() if scaling.get(ours) is not None}
    return {"rotary_scaling_factor": factor, "mscale": mscale, "mscale_all_dim": all_dim, **given}


def _read_yarn(saved: Settings, names: dict[str, str]) -> dict[str, Any]:
    factor = saved.number("rotary_scaling_factor") or 1.0
    if factor == 1:
        return {}
    scaling: dict[str, Any] = {"rope_type": "yarn", "factor": factor}
    for ours, theirs in names.items():
        if saved.given(theirs):
            scaling[ours] = saved.flag(theirs) if ours == "truncate" else _whole(saved.number(theirs))
    mscale = saved.number("mscale") if saved.given("mscale") else 1.0
    all_dim = saved.number("mscale_all_dim")
    if mscale and all_dim:
        return scaling | {"mscale": mscale, "mscale_all_dim": all_dim}
    if (mscale, all_dim) != (1, 0):  # transformers ignores either one when the other is zero
        scaling["attention_factor"] = round(magnitude(factor, mscale) / magnitude(factor, all_dim), 12)
    return scaling | ({"mscale_all_dim": all_dim} if all_dim else {})


def _factor(arch: Arch) -> float:
    original = arch.rope_scaling.get("original_max_position_embeddings") or arch.max_positions
    return float(arch.rope_scaling.get("factor") or arch.max_positions / original)


def _whole(value: float) -> float:
    return value if value % 1 else int(value)
